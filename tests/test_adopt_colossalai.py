"""A file in the manner of ColossalAI's own tests, run unchanged."""

import importlib.util
import os
import subprocess
import sys

import pytest

FOR_COLOSSALAI = """
import copy
import pytest, torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import colossalai
from colossalai.testing import assert_close, parameterize, rerun_if_address_is_in_use, spawn
from colossalai.testing.random import seed_all
from colossalai.utils import get_current_device
from colossalai.zero import LowLevelZeroOptimizer

@parameterize("partition_grad", [False, True])
def compare(partition_grad, factor):
    seed_all(3)
    model = torch.nn.Linear(6, 5).cuda()
    twin = DDP(copy.deepcopy(model).to("cuda"), device_ids=[torch.cuda.current_device()])
    plain = torch.optim.SGD(twin.parameters(), lr=factor)
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    zero = LowLevelZeroOptimizer(sgd, partition_grad=partition_grad)
    seed_all(dist.get_rank())
    features = torch.rand(4, 6, device="cuda").to(get_current_device())
    twin(features).sum().backward()
    zero.backward(model(features).sum())
    plain.step()
    zero.step()
    torch.cuda.synchronize()
    dist.barrier(dist.new_group(backend="nccl"))
    assert_close(model.weight, twin.module.weight)

def run_dist(rank, world_size, port, factor, **old):
    colossalai.launch(
        rank=rank, world_size=world_size, host="localhost", port=port, backend="nccl", **old
    )
    compare(factor=factor)

@pytest.mark.dist
@pytest.mark.parametrize("old", [{}, {"config": {}}])
@rerun_if_address_is_in_use()
def test_right(old):
    spawn(run_dist, 2, factor=1, **old)

@pytest.mark.dist
def test_wrong():
    spawn(run_dist, 2, factor=2)
"""


@pytest.mark.skipif(not importlib.util.find_spec("colossalai"), reason="needs colossalai")
@pytest.mark.usefixtures("warm_start")
def test_it_runs_on_this_launcher_and_can_still_fail(tmp_path):
    (tmp_path / "test_theirs.py").write_text(FOR_COLOSSALAI)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-v",
            "-p",
            "harness.adopt_colossalai",
            "--dist-backend=gloo",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    for words in (
        "dist tests: 2 passed, 1 failed",
        "ranks 0, 1 raised AssertionError: Tensor-likes are not close",
        "the CPU for .cuda(), CUDA devices and NCCL",
    ):
        assert words in done.stdout, done.stdout + done.stderr
