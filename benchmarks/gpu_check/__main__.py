"""Runs the parts in turn, whatever becomes of each, and leaves all that they say in one folder."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from harness.ranks import BackendUnavailable, resolve_backend, settings

#: What is not done by then is cut off, and reported as that.
SECONDS = 540
_CUT_OFF = (124, 137)


class Ending(NamedTuple):
    passed: bool
    summary: list[str]


class Run:
    def __init__(self, folder: Path, backend: str, seconds: float) -> None:
        self.folder, self.endings = folder, dict[str, Ending]()
        self._backend, self._deadline = backend, time.monotonic() + seconds

    def python(self, name: str, arguments: list[str], most_seconds: float) -> bool:
        seconds = max(min(most_seconds, self._deadline - time.monotonic()), 1)
        print(f"gpu-check: {name}, for at most {seconds:.0f} s", flush=True)
        # Interrupted as by Ctrl-C, pytest still says what it has done.
        limited = ["timeout", "--foreground", "--signal=INT", "--kill-after=15", f"{seconds:.0f}"]
        log = self.folder / f"{name}.log"
        with log.open("wb") as file:
            command = [*limited, sys.executable, "-u", "-m", *arguments]
            status = subprocess.run(command, stdout=file, stderr=subprocess.STDOUT).returncode
        lines = log.read_text(errors="replace").splitlines()
        summary = [line for line in lines if line.startswith(("ranks:", "versions:", "cases:"))]
        summary += [line.strip() for line in lines[-1:]]
        summary += ["cut off for time"] * (status in _CUT_OFF)
        self.endings[name] = Ending(status == 0, summary)
        (self.folder / "summary.txt").write_text(self.summary())
        return status == 0

    def pytest(self, name: str, arguments: list[str], most_seconds: float) -> bool:
        flags = ["-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "--dist-timeout=60"]
        flags += [f"--dist-backend={self._backend}", f"--dist-results={self.folder}/results/{name}"]
        flags += ["-p", "benchmarks.gpu_check.plugin", f"--tracebacks={self.folder}/tracebacks.txt"]
        return self.python(name, ["pytest", *flags, *arguments], most_seconds)

    def summary(self) -> str:
        lines = [f"make gpu-check, on Python {sys.version.split()[0]}:"]
        for name, (passed, summary) in self.endings.items():
            lines.append(f"- {name} {'passed' if passed else 'FAILED'}: {'; '.join(summary)}")
        return "\n".join(lines) + "\n"


def check(run: Run) -> None:
    run.pytest("emulation-is-true", ["tests/like_a_gpu"], 150)
    launcher, together = "tests/ranks/test_on_gpus.py", "test_ranks_reduce_on_gpus"
    several_ranks = run.pytest("collectives", [launcher, "-k", together], 90)
    run.pytest("launcher", [launcher, "-k", f"not {together}"], 90 if several_ranks else 30)
    # One rank still reaches the devices, the kernels and offloading.
    narrowed = [] if several_ranks else ["--dist-max-world-size=1"]
    run.python("doctor", ["harness", "doctor"], 60)
    name = "engines" if several_ranks else "engines-on-one-rank"
    run.pytest(name, ["-m", "dist", "suites", "--dist-tier=full", *narrowed], SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check")
    parser.add_argument("--backend", choices=("nccl", "emulated"), default="nccl")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    folder = arguments.out.absolute() / time.strftime("%Y-%m-%dT%H-%M-%S")
    folder.mkdir(parents=True)
    run = Run(folder, arguments.backend, SECONDS)
    try:
        with settings.overridden(backend=arguments.backend):
            resolve_backend()
    except BackendUnavailable as error:
        run.python("doctor", ["harness", "doctor"], 120)
        print(f"gpu-check: no test was run, since {error}. See {folder}", file=sys.stderr)
        return 2
    check(run)
    print(f"\n{run.summary()}\nLogs, tracebacks and results are in {folder}")
    return int(not all(ending.passed for ending in run.endings.values()))


if __name__ == "__main__":
    sys.exit(main())
