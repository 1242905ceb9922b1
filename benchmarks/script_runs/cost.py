"""The time, memory and scratch space of a comparison, beside its two commands alone."""

import contextlib
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.run.memory import GIB
from harness.scripts.comparison import STEPS

SECONDS_BETWEEN_SAMPLES = 0.5
TIMEOUT = 1800


class Script(NamedTuple):
    words: list[str]
    words_of_the_ranks: Sequence[str] = ()
    rounds: int = 3  # the median counts
    trained_parameters: int = 0  # if its scratch space is worth stating


SCRIPTS = {
    "example": Script(["examples/train.py", "--fixed"], ["--batch=2", "--accumulate=4"]),
    "loop": Script(["-m", "benchmarks.script_runs.loop", "--model=language"], ["--layout=fsdp2"]),
    "trainer": Script(
        ["-m", "suites.scripts.hugging_face_trainer", "--out={folder}"], ["--accumulate=2"]
    ),
    **{
        f"tensors{count}": Script(
            ["-m", "benchmarks.script_runs.many_tensors", str(count)], rounds=1
        )
        for count in (60, 600, 1800)
    },
    "gpt2": Script(["-m", "benchmarks.script_runs.gpt2"], rounds=1, trained_parameters=124_439_808),
}


class Cost(NamedTuple):
    status: int
    seconds: float
    cpu_seconds: float
    memory: float  # the peak of the proportional set size, over all its processes
    scratch: float  # the peak of the files in TMPDIR


def cost_of(words: list[str], is_sampled: bool) -> Cost:
    """Sampling takes CPU from what it measures, so a short run is timed without it."""
    memory = scratch = 0
    with tempfile.TemporaryDirectory() as folder:
        before, started = os.times(), time.monotonic()
        process = psutil.Popen(
            [sys.executable, *words],
            env=os.environ | {"TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while is_sampled and process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                family = [process, *process.children(recursive=True)]
                memory = max(memory, sum(member.memory_full_info().pss for member in family))
                scratch = max(scratch, sum(p.lstat().st_size for p in Path(folder).rglob("*")))
            time.sleep(SECONDS_BETWEEN_SAMPLES)
        status = process.wait(TIMEOUT)
        seconds, after = time.monotonic() - started, os.times()
    cpu_seconds = sum(after[2:4]) - sum(before[2:4])  # of the children
    return Cost(status, seconds, cpu_seconds, memory, scratch)


def _costs_of(script: Script, is_sampled: bool) -> tuple[Cost, Cost]:
    """Of the two commands alone, and of the comparison."""
    with tempfile.TemporaryDirectory() as folder:
        baseline = [word.format(folder=folder) for word in script.words]
        command = ["-m", "suites.scripts.torchrun", "2", *baseline, *script.words_of_the_ranks]
        first, second = cost_of(command, is_sampled), cost_of(baseline, is_sampled)
        flags = ["--baseline", shlex.join([sys.executable, *baseline])]
        compare = ["-m", "harness", "compare", *flags, "--", sys.executable, *command]
        # The commands' statuses are not tested, since gloo's threads sometimes abort at exit.
        compared = cost_of(compare, is_sampled)
        if compared.status:
            raise SystemExit(f"{shlex.join(compare)} ended with status {compared.status}")
        alone = Cost(
            status=first.status or second.status,
            seconds=first.seconds + second.seconds,
            cpu_seconds=first.cpu_seconds + second.cpu_seconds,
            memory=max(first.memory, second.memory),
            scratch=0,
        )
        return alone, compared


def measure(names: Sequence[str]) -> None:
    for name in names or SCRIPTS:
        script = SCRIPTS[name]
        is_long = script.trained_parameters > 0
        rounds = [_costs_of(script, is_sampled=is_long) for _ in range(script.rounds)]
        alone, compared = rounds[0] if is_long else _costs_of(script, is_sampled=True)
        seconds = statistics.median(alone.seconds for alone, _ in rounds)
        ratio = statistics.median(compared.seconds / alone.seconds for alone, compared in rounds)
        cpu_seconds = statistics.median(compared.cpu_seconds for _, compared in rounds)
        print(
            f"{name}: {ratio:.2f} times the {seconds:.1f} s of the two, {cpu_seconds:.1f} CPU s, "
            f"and {compared.memory / alone.memory:.2f} times the memory of the larger",
            flush=True,
        )
        if is_long:
            per_step = compared.scratch / script.trained_parameters / STEPS
            print(f"  scratch: {compared.scratch / GIB:.1f} GiB, {per_step:.2f} B/parameter/step")
