import os

import pytest
import torch
import torch.distributed as dist
from launching import DistributedFixture, DistributedTest

IMPORTED_BY = os.getpid()
torch.manual_seed(7)


class NeedsABackend(type):
    def __getattr__(cls, name):
        raise AttributeError(name) if name.startswith("_") else ImportError("not installed")


class Placeholder(metaclass=NeedsABackend):
    """As transformers has for a class whose backend is missing. Collection must get past it."""


class saved_by_two(DistributedFixture):
    def run(self, tmp_path):
        (tmp_path / f"saved {dist.get_rank()}").touch()


class TestOnRanks(DistributedTest):
    @pytest.mark.world_size([1, 3])
    def test_sizes(self, tmp_path):
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        assert total.item() == int(os.environ["WORLD_SIZE"])
        assert (tmp_path / "ran 1").exists() == (total.item() == 3)
        (tmp_path / f"ran {dist.get_world_size()}").touch()

    @pytest.mark.world_size(1)
    def test_fixture(self, saved_by_two, tmp_path):
        assert sorted(file.name for file in tmp_path.glob("saved*")) == ["saved 0", "saved 1"]

    def test_file_was_imported_before_the_fork(self):
        assert os.getppid() == IMPORTED_BY
        assert torch.initial_seed() == 7

    def test_one_rank_fails(self):
        assert dist.get_rank() * 10 == 0

    def test_skip(self):
        pytest.skip("not today")

    def test_one_rank_skips(self):
        if dist.get_rank() == 1:
            pytest.skip("only here")

    @pytest.mark.xfail(raises=KeyError, strict=True)
    def test_xfail(self):
        raise KeyError

    @pytest.mark.world_size(9)
    def test_too_few_gpus(self):
        pass

    @pytest.mark.world_size(12)
    def test_deselected(self):
        pass


class TestReusing(DistributedTest):
    reuse_dist_env = True
    worlds = []

    @pytest.mark.parametrize("earlier_tests", [0, 1])
    def test_same_group(self, earlier_tests):
        assert self.worlds == [dist.group.WORLD] * earlier_tests
        self.worlds.append(dist.group.WORLD)


class TestWithoutVariables(DistributedTest):
    world_size = 1
    set_dist_env = False

    def test_none_is_set(self):
        assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"} & os.environ.keys()


class TestOldRelease(DistributedTest):
    world_size = 1

    def _dist_run(self, local_rank, num_procs, skip_msg):
        skip_msg.put(f"rank {local_rank} of {num_procs}")

    def _dist_destroy(self):
        pass

    def test_skip_in_a_queue(self):
        pass
