"""`make gpu-check`: the launcher's tests and the smoke tier on NCCL, and lines for the docs."""

import subprocess
import sys
import time

from harness.ranks import RanksError, resolve_backend, settings

#: What is not done by then is cut off, and reported as that.
SECONDS = 450
PARTS = {
    "launcher": [
        "tests/ranks/test_on_gpus.py",
        "tests/ranks/test_leases.py",
        "tests/ranks/test_rank_scripts.py",
    ],
    "smoke tier": ["-m", "dist", "suites", "--dist-tier=smoke", "--dist-timeout=90"],
}
FLAGS = ["-q", "-rf", "--tb=short", "--dist-backend=nccl", "--dist-share-gpus"]


def run_part(arguments: list[str], seconds: float) -> tuple[bool, list[str]]:
    """Whether it passed, and its summary."""
    # Interrupted as by Ctrl-C, pytest still says what it has done.
    limited = [
        "timeout",
        "--foreground",
        "--signal=INT",
        "--kill-after=10",
        f"{max(seconds, 1):.0f}",
    ]
    command = [*limited, sys.executable, "-m", "pytest", *FLAGS, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    lines = done.stdout.splitlines()
    summary = [line for line in lines if line.startswith(("ranks:", "versions:", "cases:"))]
    cut = ["cut off for time"] if done.returncode in (124, 137) else []
    return done.returncode == 0, [*summary, *lines[-1:], *cut]


def main() -> int:
    deadline = time.monotonic() + SECONDS
    try:
        with settings.overridden(backend="nccl"):
            resolve_backend()
    except RanksError as error:
        print(f"gpu-check: nothing was run, since {error}", file=sys.stderr)
        return 2
    results = {name: run_part(part, deadline - time.monotonic()) for name, part in PARTS.items()}
    print(f"For docs/gpus.md, from `make gpu-check` on Python {sys.version.split()[0]}:\n")
    for name, (_, summary) in results.items():
        print(f"- {name}: {'; '.join(summary)}")
    return int(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
