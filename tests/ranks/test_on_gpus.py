"""The launcher on GPUs: real ones if there are any, else emulated. `make gpu-check` runs these."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks import rank_faults
from harness import emulated, launch, spawn
from harness.ranks import RanksTimedOut, run_on_ranks, settings
from harness.ranks.devices import gpu_names
from harness.run.stream_delays import side_streams

ARE_REAL = settings.backend != "emulated" and bool(gpu_names())


@pytest.fixture(autouse=True)
def on_gpus():
    with settings.overridden(backend="nccl" if ARE_REAL else "emulated", fresh=False, timeout=40):
        yield


def total(env, action=rank_faults.does_nothing):
    ones = torch.ones(1, device=env.device)
    dist.all_reduce(ones)
    ones.item()
    if env.rank == 1:
        action()
    dist.all_reduce(ones)
    return ones.device.type, ones.item()


def launched_total(rank, world_size, port):
    return total(launch(rank, world_size, port))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ranks_reduce_on_gpus_shared_or_not(size):
    expected = [("cuda", size**2)] * size
    assert run_on_ranks(total, world_size=size) == spawn(launched_total, size) == expected
    assert emulated.is_on() or not torch.cuda.is_initialized()


@pytest.mark.parametrize("fault", [rank_faults.raises, rank_faults.is_killed])
def test_a_fault_frees_the_peers(fault):
    with pytest.raises(Exception, match=rank_faults.ENDINGS[fault][1]):
        run_on_ranks(total, fault, world_size=2)
    assert run_on_ranks(total, world_size=2) == [("cuda", 4)] * 2


def test_a_hang_saves_the_flight_recorder():
    run_on_ranks(total, world_size=2)
    with pytest.raises(RanksTimedOut, match=r"last collective: .*all_reduce") as caught:
        run_on_ranks(total, rank_faults.hangs, world_size=2, timeout=3)
    folder = Path(re.search("is saved in (.*)", str(caught.value))[1])
    assert sorted(file.name for file in folder.iterdir()) == ["trace_0", "trace_1"]


def read_without_waiting(env):
    value, stream = torch.zeros(1, device=env.device), torch.cuda.Stream()
    value.add_(0).clone()  # loading a kernel for the first time waits for the device
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with side_streams(delayed=True), torch.cuda.stream(stream):
        value.add_(1)
    return value.clone().item()


@pytest.mark.skipif(not ARE_REAL, reason="emulated GPUs do all work in order")
def test_a_delayed_side_stream_shows_a_missing_wait():
    assert run_on_ranks(read_without_waiting, world_size=1) == [0]


LOOKS_AT_THE_GPU = """
import ctypes, torch
from harness.ranks.preloading import fork_is_safe

assert torch.cuda.device_count()  # which asks NVML
print(fork_is_safe())
ctypes.CDLL("libcuda.so.1").cuInit(0)  # as a library does that torch knows nothing of
print(fork_is_safe())
"""


@pytest.mark.skipif(not ARE_REAL, reason="emulated GPUs have no driver")
def test_counting_the_gpus_leaves_a_fork_safe_and_starting_cuda_does_not():
    said = subprocess.check_output([sys.executable, "-c", LOOKS_AT_THE_GPU], text=True, timeout=90)
    assert said.split() == ["True", "False"]
