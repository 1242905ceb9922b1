import os
import time
import unittest

import library
import pytest
import ranked_library
import torch
import torch.distributed as dist

from harness.emulated.refusals import cannot_run

RANK = int(os.environ["RANK"])


def test_fixtures_and_flags(group, request):
    total = torch.full([request.config.getoption("width")], RANK + 1.0, device="cuda")
    dist.all_reduce(total, group=group)
    assert total.tolist() == [3, 3, 3]


def test_only_what_reads_the_rank_is_imported_on_it():
    assert os.getpid() != library.IMPORTED_BY
    assert ranked_library.RANK == RANK == dist.get_rank()


class TestWithState:
    @classmethod
    def setup_class(cls):
        cls.calls = []

    def setup_method(self):
        dist.barrier()
        self.calls.append("setup")

    def teardown_method(self):
        dist.barrier()
        self.calls.append("teardown")

    def test_first(self):
        assert self.calls == ["setup"]

    @pytest.mark.skipif(os.environ["WORLD_SIZE"] != "8", reason="needs 8 ranks")
    def test_all_skip(self):
        raise AssertionError

    def test_same_ranks(self):
        assert self.calls == ["setup", "teardown", "setup"]

    def test_one_rank_fails(self):
        assert RANK * 10 == 0
        dist.all_reduce(torch.ones(1, device="cuda"))

    def test_new_ranks(self):
        assert self.calls == ["setup"]


@pytest.mark.skipif(RANK == 0, reason="not on the first rank")
def test_skip_beside_a_failure():
    raise KeyError("planted")


@pytest.mark.skipif(RANK == 1, reason="not on the second rank")
def test_skip_beside_a_pass():
    assert RANK == 0


@pytest.mark.xfail(raises=KeyError)
def test_xfail():
    raise KeyError


def test_failure_after_an_xfailed_subtest(subtests):
    with subtests.test():
        pytest.xfail("known")
    with subtests.test():
        raise KeyError("planted")


def test_skipped_subtest(subtests):
    with subtests.test():
        pytest.skip("only this part")


def test_no_fixture(missing):
    raise AssertionError


def test_no_kernel():
    raise cannot_run("my_kernel")


@pytest.mark.parametrize("rank", [RANK])
def test_id_differs(rank):
    assert rank == RANK


def test_race():
    tensor = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.mul_(2)


class TestCase(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()

    def test_unittest(self):
        assert self.rank == RANK


@pytest.mark.dist(timeout=3)
def test_hang():
    time.sleep(1000 * RANK)


def test_last():
    dist.barrier()
