"""What a rank can do wrong, and the words that must then name it."""

import ctypes
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist


def raises() -> None:
    raise ValueError("planted")


def raises_unpicklable() -> None:
    raise ValueError("planted", threading.Lock())


def exits_with_0() -> None:
    os._exit(0)


def segfaults() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def is_killed() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def hangs() -> None:
    time.sleep(600)


def floods() -> None:
    for _ in range(2000):
        print("x" * 10_000)
    raises()


def leaves_a_child() -> None:
    subprocess.Popen(["sleep", "600"], start_new_session=True)


def adds_a_collective() -> None:
    dist.all_reduce(torch.ones(1), async_op=True)


def destroys_the_group() -> None:
    dist.destroy_process_group()


def skips() -> None:
    pytest.skip("planted")


def xfails() -> None:
    pytest.xfail("planted")


def does_nothing() -> None:
    pass


#: What rank 1 does, the test's outcome, and a pattern for its report.
ENDINGS: dict[Callable[[], None], tuple[str, str]] = {
    raises: ("failed", "rank 1 raised ValueError: planted"),
    raises_unpicklable: ("failed", r"rank 1 raised ValueError: \('planted'"),
    exits_with_0: ("failed", "rank 1 exited with code 0"),
    segfaults: ("failed", "rank 1 was killed by SIGSEGV"),
    is_killed: ("failed", "rank 1 was killed by SIGKILL"),
    hangs: ("failed", "(?s)rank 1 did not finish.* in hangs"),
    floods: ("failed", "rank 1 raised ValueError: planted"),
    leaves_a_child: ("failed", "rank 1 left a process running"),
    adds_a_collective: ("failed", r"mismatched collectives.* rank 1 issued \d"),
    destroys_the_group: ("failed", "rank 1 destroyed the process group"),
    skips: ("skipped", "planted"),
    xfails: ("xfailed", ""),
    does_nothing: ("passed", ""),
}
