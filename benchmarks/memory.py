"""Peak memory of `shardcheck check` on a full-size model, in all its processes together.

    python -m benchmarks.memory [arguments of check]

Without arguments it checks distilgpt2 over three steps and over nine, and gives the ratio.
"""

import contextlib
import subprocess
import sys
import time

import psutil

GIB = 2**30
SECONDS_BETWEEN_SAMPLES = 0.05
DISTILGPT2 = ["hf:distilbert/distilgpt2", "--full-size", "--engine", "fsdp2"]


def peak_gib(words: list[str]) -> float:
    """Resident sizes are summed, so pages that the processes share count once for each."""
    started, peak = time.monotonic(), 0
    check = subprocess.Popen([sys.executable, "-m", "harness", "check", *words])
    root = psutil.Process(check.pid)
    while check.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [root, *root.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in processes))
        time.sleep(SECONDS_BETWEEN_SAMPLES)
    seconds = time.monotonic() - started
    print(f"{' '.join(words)}: exit {check.returncode}, {peak / GIB:.2f} GiB, {seconds:.0f} s")
    return peak / GIB


if __name__ == "__main__":
    if sys.argv[1:]:
        peak_gib(sys.argv[1:])
    else:
        few, many = (peak_gib([*DISTILGPT2, "--steps", steps]) for steps in ("3", "9"))
        print(f"nine steps take {many / few:.2f} times the memory of three")
