"""A faulty rank fails its own call, by name and with its cause, and the next call works."""

import atexit
import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessRaisedException

from harness import spawn
from harness.ranks import (
    RankDied,
    RankMisbehaved,
    RanksError,
    RanksTimedOut,
    run_on_ranks,
    settings,
)


@pytest.fixture(autouse=True)
def warm_cpu_ranks():
    with settings.overridden(backend="gloo", fresh=False, timeout=120):
        yield


def pid(dist_env):
    return os.getpid()


def on_rank_one(dist_env, fault):
    if dist_env.rank == 1:
        fault()
    dist.barrier()


def raises():
    raise ValueError("planted")


def raises_unpicklable():
    raise ValueError("planted", threading.Lock())


def exits_quietly():
    os._exit(0)


def segfaults():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def starts_ranks():
    spawn(pid)


def hangs():
    time.sleep(600)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (raises, ProcessRaisedException, r"raised ValueError: planted\n.*in raises\n"),
        (raises_unpicklable, ProcessRaisedException, r"raised ValueError: \('planted'"),
        (sys.exit, RankDied, r"called sys.exit"),
        (exits_quietly, RankDied, r"exited with code 0 before finishing"),
        (segfaults, RankDied, r"was killed by SIGSEGV.*in segfaults"),
        (is_killed, RankDied, r"was killed by SIGKILL"),
        (starts_ranks, ProcessRaisedException, r"raised .*a rank cannot start ranks"),
    ],
)
def test_fault(fault, error, message):
    before = run_on_ranks(pid, world_size=3)
    with pytest.raises(error, match=f"(?s)^rank 1 {message}") as caught:
        run_on_ranks(on_rank_one, fault, world_size=3)
    assert "by peer" not in str(caught.value)
    assert not any(os.path.exists(f"/proc/{each}") for each in before)
    assert len(run_on_ranks(pid, world_size=3)) == 3


def always_raises(dist_env):
    dist.barrier()
    raises()


def test_the_same_exception_is_shown_once():
    with pytest.raises(ProcessRaisedException) as caught:
        run_on_ranks(always_raises, world_size=3)
    assert str(caught.value).count("Traceback") == 1


def test_a_hang_shows_each_distinct_stack():
    run_on_ranks(pid, world_size=3)
    with pytest.raises(RanksTimedOut) as caught:
        run_on_ranks(on_rank_one, hangs, world_size=3, timeout=3)
    assert re.search(r"(?s)ranks 0, 2:.* in barrier.*rank 1:.* in hangs", str(caught.value))


def sends_to_rank_one(dist_env):
    if dist_env.rank < 2:
        (dist.recv if dist_env.rank else dist.send)(torch.ones(1), 1 - dist_env.rank)
    return os.getpid()


def test_a_rank_that_sends_nothing_is_not_out_of_step():
    first, second = (run_on_ranks(sends_to_rank_one, world_size=3) for _ in range(2))
    assert first == second


def leaves_a_daemon(dist_env):
    subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True, check=True)


def test_a_process_left_behind_fails_the_call_and_is_killed():
    with pytest.raises(RankMisbehaved, match=r"rank 0 left a process.*sleep 600") as caught:
        run_on_ranks(leaves_a_daemon, world_size=1)
    stray = re.search(r"pid (\d+)", str(caught.value))[1]
    deadline = time.monotonic() + 30
    while os.path.exists(f"/proc/{stray}") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not os.path.exists(f"/proc/{stray}")


def hangs_at_exit(rank, world_size, port):
    atexit.register(hangs)


def test_teardown_has_a_deadline(monkeypatch):
    monkeypatch.setattr("harness.ranks.group.TEARDOWN_TIMEOUT", 1)
    with pytest.raises(RanksTimedOut, match=r"(?s)rank 0 did not finish tearing down.* in hangs"):
        spawn(hangs_at_exit)


def test_a_rank_that_died_while_idle_is_replaced():
    victim, _ = run_on_ranks(pid, world_size=2)
    os.kill(victim, signal.SIGKILL)
    while os.path.exists(f"/proc/{victim}"):
        time.sleep(0.01)
    assert victim not in run_on_ranks(pid, world_size=2)


def test_faults_leak_no_descriptors():
    def descriptors_after_a_fault():
        with pytest.raises(RanksError):
            run_on_ranks(on_rank_one, exits_quietly, world_size=2)
        return len(os.listdir("/dev/fd"))

    assert descriptors_after_a_fault() >= descriptors_after_a_fault()
