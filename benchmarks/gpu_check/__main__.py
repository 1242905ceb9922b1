"""Runs the parts side by side, whatever becomes of each, and leaves their logs in one folder.

The run leases the machine's GPUs once, and its parts use them at the same time. Each engine is a
part, so that each has run its riskiest cases when the time is up.
"""

import argparse
import contextlib
import enum
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf
from pathlib import Path
from typing import NamedTuple

from harness.engines.catalog import engine_names
from harness.ranks import BackendUnavailable, resolve_backend, settings
from harness.ranks.devices import leasable_devices
from harness.ranks.gpus import find_gpus
from harness.ranks.leases import lease

#: What is not done by then is cut off, and reported as that.
SECONDS = 540
_INTERRUPTED, _KILLED = 124, 137  # the statuses of `timeout`
# Each rank, idle ones too, holds a CUDA context and NCCL's buffers.
_GPU_BYTES_OF_A_PART = 5 * 2**30
_SUMMARY_LINES = ("ranks:", "versions:", "cases:", "not reached:")

_MATRIX = "suites/test_matrix.py"
_ON_MESHES = [
    "suites/test_layout_conversions.py",
    "suites/test_mesh_linear.py",
    "suites/test_parallel_linears.py",
]
_LAUNCHER, _COLLECTIVES = "tests/ranks/test_on_gpus.py", "test_ranks_reduce_on_gpus"


class Outcome(enum.Enum):
    PASSED = "passed"
    UNFINISHED = "passed as far as it got"
    FAILED = "FAILED"


class Ending(NamedTuple):
    outcome: Outcome
    summary: list[str]


class Run:
    def __init__(self, folder: Path, backend: str, seconds: float) -> None:
        self.folder, self.endings = folder, dict[str, Ending]()
        self._backend, self._deadline = backend, time.monotonic() + seconds
        self._lock = threading.Lock()

    def python(
        self, name: str, arguments: list[str], most_seconds: float = inf, must_finish: bool = True
    ) -> Outcome:
        seconds = max(min(most_seconds, self._deadline - time.monotonic()), 1)
        print(f"gpu-check: {name}, for at most {seconds:.0f} s", flush=True)
        # Interrupted as by Ctrl-C, pytest still says what it has done.
        limited = ["timeout", "--foreground", "--signal=INT", "--kill-after=15", f"{seconds:.0f}"]
        variables = os.environ | {"SHARDCHECK_LEASES": str(self.folder / "leases" / name)}
        log = self.folder / f"{name}.log"
        with log.open("wb") as file:
            command = [*limited, sys.executable, "-u", "-m", *arguments]
            status = subprocess.call(command, stdout=file, stderr=subprocess.STDOUT, env=variables)
        *lines, last = log.read_text(errors="replace").splitlines() or [""]
        summary = [*(line for line in lines if line.startswith(_SUMMARY_LINES)), last.strip(" =")]
        if status in (_INTERRUPTED, _KILLED):
            summary.append("cut off for time")
        outcome = Outcome.FAILED if status else Outcome.PASSED
        if status == _INTERRUPTED and not must_finish and _counts_no_failure(last):
            outcome = Outcome.UNFINISHED
        with self._lock:
            self.endings[name] = Ending(outcome, summary)
            (self.folder / "summary.txt").write_text(self.summary())
        return outcome

    def pytest(
        self, name: str, arguments: list[str], most_seconds: float = inf, must_finish: bool = True
    ) -> Outcome:
        flags = ["-v", "-rfEs", "--tb=short", "--durations=0", "-p", "no:cacheprovider"]
        flags += [f"--dist-backend={self._backend}", f"--dist-results={self.folder}/results/{name}"]
        flags += ["-p", "benchmarks.gpu_check.plugin", f"--tracebacks={self.folder}/tracebacks.txt"]
        return self.python(name, ["pytest", *flags, *arguments], most_seconds, must_finish)

    def summary(self) -> str:
        lines = [f"make gpu-check, on Python {sys.version.split()[0]}:"]
        for name, (outcome, summary) in sorted(self.endings.items()):
            lines.append(f"- {name} {outcome.value}: {'; '.join(summary)}")
        return "\n".join(lines) + "\n"


def _counts_no_failure(last_line: str) -> bool:
    """Whether pytest's last line counts some tests that ended well, and none that did not."""
    words = set(re.findall(r"\d+ ([a-z]+)", last_line))
    return bool(words & {"passed", "xfailed"}) and not words & {"failed", "error", "errors"}


def check(run: Run) -> None:
    """The engines start last: they keep the GPU busy, and some of the other tests time it."""
    with ThreadPoolExecutor(max_workers=_parts_at_once()) as pool:
        collectives = pool.submit(run.pytest, "collectives", [_LAUNCHER, "-k", _COLLECTIVES], 120)
        parts = [pool.submit(run.python, "doctor", ["harness", "doctor"])]
        parts += [pool.submit(run.pytest, *part) for part in _short_parts().items()]
        on_one_rank = collectives.result() is not Outcome.PASSED
        for name, arguments in _engine_parts(on_one_rank).items():
            parts.append(pool.submit(run.pytest, name, arguments, must_finish=False))
        for part in parts:
            part.result()


def _parts_at_once() -> int:
    cores, memory = len(os.sched_getaffinity(0)), find_gpus().memory
    return max(min(cores, memory // _GPU_BYTES_OF_A_PART), 1) if memory else cores


def _short_parts() -> dict[str, list[str]]:
    files = sorted(Path("tests/like_a_gpu").glob("test_*.py"))
    return {
        **{f"like-a-gpu-{file.stem.removeprefix('test_')}": [str(file)] for file in files},
        "launcher": [_LAUNCHER, "-k", f"not {_COLLECTIVES}"],
        "compare": ["tests/scripts/test_compare_on_gpus.py", "-n", "6"],
    }


def _engine_parts(on_one_rank: bool) -> dict[str, list[str]]:
    """One rank still reaches the devices, the kernels and offloading."""
    others = ["-m", "dist", "suites", *(f"--ignore={file}" for file in (_MATRIX, *_ON_MESHES))]
    parts = {"meshes": _ON_MESHES, "other-suites": [*others, "--dist-tier=full"]}
    for name in engine_names():
        parts[name] = [_MATRIX, "--dist-tier=full", f"--only-engine={name}"]
    if on_one_rank:
        del parts["meshes"]
        return {f"{name}-on-one-rank": [*parts[name], "--dist-max-world-size=1"] for name in parts}
    return parts


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check")
    parser.add_argument("--backend", choices=("nccl", "emulated"), default="nccl")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=SECONDS)
    arguments = parser.parse_args()
    folder = arguments.out.absolute() / time.strftime("%Y-%m-%dT%H-%M-%S")
    folder.mkdir(parents=True)
    try:
        with settings.overridden(backend=arguments.backend):
            devices = list(leasable_devices(resolve_backend()))
    except BackendUnavailable as error:
        Run(folder, arguments.backend, 120).python("doctor", ["harness", "doctor"])
        print(f"gpu-check: no test was run, since {error}. See {folder}", file=sys.stderr)
        return 2
    with lease(devices, len(devices)) if devices else contextlib.nullcontext():
        run = Run(folder, arguments.backend, arguments.seconds)
        check(run)
    print(f"\n{run.summary()}\nLogs, tracebacks and results are in {folder}")
    return int(any(ending.outcome is Outcome.FAILED for ending in run.endings.values()))


if __name__ == "__main__":
    sys.exit(main())
