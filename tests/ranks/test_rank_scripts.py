"""Ranks started by a plain script: they can call its functions, and they end when it does."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import harness

SCRIPT = """
import dataclasses, os, subprocess, sys, time
import harness

@dataclasses.dataclass
class Result:
    rank: int

def answer(rank, world_size, port):
    return Result(harness.launch(rank, world_size, port, backend="gloo").rank)

def linger(rank, world_size, port):
    import torch
    held = torch.ones(1, device=harness.launch(rank, world_size, port).device)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(os.getppid(), os.getpid(), child.pid)
    time.sleep(600)

if __name__ == "__main__":
    print(harness.spawn(answer, 2) == [Result(0), Result(1)], "torch" in sys.modules, flush=True)
    harness.spawn(linger)
"""
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """One running script for each signal, started together to share the wait for torch."""
    script = tmp_path_factory.mktemp("script") / "train.py"
    # A shell's background job starts with SIGINT ignored.
    script.write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    path = [str(Path(harness.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    with ExitStack() as stack:
        running = {}
        for each in SIGNALS:
            # Apart, or on one GPU each would wait for the lease of another.
            environment["SHARDCHECK_LEASES"] = str(script.with_name(each.name))
            command = [sys.executable, script]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
            running[each] = stack.enter_context(process)
            stack.callback(process.kill)
        yield running


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("ending", SIGNALS, ids=lambda each: each.name)
def test_nothing_outlives_the_script(scripts, ending):
    script = scripts[ending]
    assert script.stdout.readline() == "True False\n"
    pids = script.stdout.readline().removeprefix("[rank 0]").split()
    assert [is_running(pid) for pid in pids] == [True] * 3

    script.send_signal(ending)
    script.wait(60)
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))
