# ruff: noqa: PT009  (torch's tests use its assertEqual, which compares tensors)
import os
import time
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal import common_distributed, common_fsdp, common_utils
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

from harness.emulated.refusals import cannot_run

IMPORTED_BY = os.getpid()


@common_utils.instantiate_parametrized_tests
class Processes(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        os.environ["SET_UP"] = "before the spawn"
        self._spawn_processes()
        del os.environ["SET_UP"]

    @common_distributed.requires_nccl()
    @common_distributed.skip_if_lt_x_gpu(8)
    @common_utils.parametrize("failing", [-1, 1])
    def test_rank(self, failing):
        assert (os.getppid(), os.environ["SET_UP"]) == (IMPORTED_BY, "before the spawn")
        with self.subTest(rank=self.rank):
            self.assertNotEqual(self.rank, failing)

    def test_skip_code(self):
        raise SystemExit(common_distributed.TEST_SKIPS["no_peer_access"].exit_code)

    def test_skip_beside_a_failure(self):
        if self.rank == 0:
            self.skipTest("not here")
        raise KeyError("planted")

    def test_other_exit_code(self):
        raise SystemExit(3 if self.rank else 0)

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.fail()

    @pytest.mark.filterwarnings("error:printed only")
    def test_warning(self):
        warnings.warn("printed only", stacklevel=1)

    def test_no_kernel(self):
        raise cannot_run("my_kernel")

    def test_no_kernel_beside_a_failure(self):
        if self.rank == 0:
            raise cannot_run("my_kernel")
        raise KeyError("planted")

    def test_failure_after_no_kernel(self):
        try:
            raise cannot_run("my_kernel")
        except NotImplementedError:
            return {}["planted"]

    @pytest.mark.dist(timeout=1)
    def test_hang(self):
        time.sleep(100)

    def test_race(self):
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            x.mul_(2)


class Continuous(common_distributed.MultiProcContinuousTest):
    world_size = 2
    calls = []

    @classmethod
    def backend_str(cls):
        return "nccl"

    def count_call(self):
        self.calls.append(None)
        total = torch.ones(1, device=f"cuda:{os.environ['LOCAL_RANK']}")
        dist.all_reduce(total, group=self.pg)
        self.assertEqual(total.item(), 2)
        return len(self.calls)

    def test_1_skips(self):
        self.skipTest(f"call {self.count_call()}")

    def test_2_has_the_same_ranks(self):
        self.assertEqual(self.count_call(), 2)

    def test_3_fails(self):
        self.assertEqual(self.rank, 0)

    def test_4_has_new_ranks(self):
        self.assertEqual(self.count_call(), 1)


class Sharded(common_fsdp.FSDPTest):
    world_size = 2

    def test_fsdp(self, device):
        model = fully_shard(torch.nn.Linear(4, 4, device="cuda"))
        model(torch.ones(4, device="cuda")).sum().backward()
        self.assertEqual(model.weight.grad.to_local(), torch.ones(2, 4, device="cuda"))


instantiate_device_type_tests(Sharded, globals(), only_for="cuda")


class Tensors(DTensorTestBase):
    @with_comms
    def test_dtensor(self):
        whole = distribute_tensor(torch.arange(4), self.build_device_mesh(), [Shard(0)])
        self.assertEqual((whole.to_local().tolist(), whole.is_cuda), ([self.rank], True))


class Threads(common_fsdp.FSDPTestMultiThread):
    world_size = 2

    def test_threads(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            total = torch.ones(1, device="cuda")
            dist.all_reduce(total)
            self.assertEqual((total.item(), os.getppid()), (2, IMPORTED_BY))

    def test_one_thread_fails(self):
        self.assertEqual(self.rank, 0)
