"""A file in the manner of ColossalAI's own tests, run unchanged."""

import importlib.util
import os
import subprocess
import sys

import pytest

from harness.results.record import Standing
from harness.results.store import read_results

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
@rerun_if_address_is_in_use()
def test_right():
    spawn(run_dist, 2, factor=1)

@pytest.fixture
def spawned_as_of_old():
    return spawn(run_dist, 2, factor=1, config={})

@pytest.mark.dist
def test_right_in_a_fixture(spawned_as_of_old):
    assert len(spawned_as_of_old) == 2

@pytest.mark.dist
def test_wrong():
    spawn(run_dist, 2, factor=2)
"""
ON_GPUS = """
import os, time
import pytest, torch

import colossalai
from colossalai.testing import clear_cache_before_run, spawn

IMPORTED_BY = os.getpid()

def run_dist(rank, world_size, port, check):
    colossalai.launch(rank=rank, world_size=world_size, host="localhost", port=port)
    check()

@clear_cache_before_run()
def catches():
    return "an error's text"

def is_forked():
    assert catches() is None
    assert IMPORTED_BY == os.getppid()
    assert torch.cuda.current_device() == torch.distributed.get_rank()

def waived_race():
    weight = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        weight.mul_(2)

def new_race():
    weight = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        weight.add_(2)

def test_forked():
    spawn(run_dist, 2, check=is_forked)

def test_waived_race():
    spawn(run_dist, 1, check=waived_race)

def test_new_race():
    spawn(run_dist, 1, check=new_race)

def hang(rank, world_size, port):
    time.sleep(600)

@pytest.mark.dist(timeout=1)
def test_hang():
    spawn(hang, 1)
"""
WAIVER = """
format = 1

[[bug]]
id = "lagging"
cause = "A side stream does not wait."
quantity = "race"
signature = { places = ["test_theirs.py:waived_race", "test_theirs.py:waived_race"] }
"""


def run_pytest(folder, *flags):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "pytest_shardcheck", *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    return done.stdout + done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("colossalai"), reason="needs colossalai")
@pytest.mark.usefixtures("warm_start")
def test_it_runs_on_this_launcher_and_can_still_fail(tmp_path):
    (tmp_path / "test_theirs.py").write_text(FOR_COLOSSALAI)
    output = run_pytest(tmp_path, "-p", "harness.adopt_colossalai", "--dist-backend=gloo")
    for words in (
        "dist tests: 2 passed, 1 failed",
        "ranks 0, 1 raised AssertionError: Tensor-likes are not close",
        "the CPU for .cuda(), CUDA devices and NCCL",
    ):
        assert words in output, output


@pytest.mark.skipif(not importlib.util.find_spec("colossalai"), reason="needs colossalai")
@pytest.mark.usefixtures("warm_start")
def test_the_backends_flag_alone_adopts_them(tmp_path):
    (tmp_path / "test_theirs.py").write_text(ON_GPUS)
    (tmp_path / "races.toml").write_text(WAIVER)
    flags = ["--dist-backend=emulated", "--dist-ledger=races.toml", "--dist-results=results"]
    output = run_pytest(tmp_path, *flags)
    assert "dist tests: 1 passed, 2 failed, 1 xfailed" in output, output
    assert "in hang" in output
    assert 'drops the result "an error\'s text"' in output

    stored = {record.id.partition("::")[2]: record for record in read_results(tmp_path / "results")}
    assert stored["test_forked"].outcome is Standing.PASSES
    assert stored["test_hang"].outcome is Standing.FAILS
    assert stored["test_new_race"].outcome is Standing.DIVERGES
    assert stored["test_waived_race"].known.startswith("lagging")
