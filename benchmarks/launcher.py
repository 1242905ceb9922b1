"""Times this launcher beside its peers, in one run: `python -m benchmarks.launcher`.

Every launcher runs the same step, as pytest tests. The two that start new interpreters are timed
on a sample, and their whole run is that times the number of tests.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

FILES, TESTS_IN_A_FILE, SAMPLE, PLAIN_RUNS = 20, 10, 3, 15
ROOT = Path(__file__).parents[1]
IMPORTS = "import pytest\nfrom benchmarks.launch_step import ddp_step, join_and_step\n"
# For each launcher, the head of a test file and one test of it.
SOURCES = {
    "warm": ("", "@pytest.mark.dist(world_size=2)\ndef test_{n}(): ddp_step()"),
    "spawn": ("from harness import spawn", "def test_{n}(): spawn(join_and_step, 2)"),
    "torch": (
        "from harness import free_port\nfrom torch.multiprocessing import spawn",
        "def test_{n}(): spawn(join_and_step, (2, free_port()), 2)",
    ),
    "colossalai": (
        "from colossalai.testing import spawn",
        "def test_{n}(): spawn(join_and_step, 2)",
    ),
    "continuous": (
        "from torch.testing._internal import common_distributed\n"
        "class TestStep(common_distributed.MultiProcContinuousTest):\n"
        "    world_size = 2\n"
        "    backend_str = classmethod(lambda cls: 'gloo')",
        "    def test_{n}(self): ddp_step()",
    ),
}
CONFTEST = """
import json, psutil
seconds = []
def pytest_runtest_logreport(report):
    if report.when == "setup":
        seconds.append(0)
    seconds[-1] += report.duration
def pytest_runtest_teardown(item, nextitem):
    if nextitem is None:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        megabytes = [process.memory_info().rss / 2**20 for process in processes]
        json.dump([seconds, megabytes[0], sum(megabytes[1:])], open("figures.json", "w"))
"""


class Timing(NamedTuple):
    whole: float
    a_test: float  # the median, without each file's first
    pytest_megabytes: float
    ranks_megabytes: float


def run_pytest(folder: Path, *flags: str, **variables: str) -> float:
    variables |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
    start = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, timeout=3600
    )
    if done.returncode:
        raise RuntimeError(done.stdout.decode() + done.stderr.decode())
    return time.perf_counter() - start


def timed(launcher: str, files: int, tests: int) -> Timing:
    head, test = SOURCES[launcher]
    source = "\n".join([IMPORTS, head, *(test.format(n=n) for n in range(tests))])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conftest.py").write_text(CONFTEST)
        for number in range(files):
            (folder / f"test_{number}.py").write_text(source)
        ours = ("-p", "harness.plugin", "--dist-backend=gloo")
        whole = run_pytest(folder, *(ours if launcher in ("warm", "spawn") else ()))
        seconds, *megabytes = json.loads((folder / "figures.json").read_text())
    later = [each for index, each in enumerate(seconds[:-1]) if index % tests]
    return Timing(whole, statistics.median(later), *megabytes)


def added_to_a_plain_run() -> float:
    with tempfile.TemporaryDirectory() as name:
        test = "import sys\ndef test_plain(): assert 'torch' not in sys.modules"
        Path(name, "test_plain.py").write_text(test)
        # With cached bytecode, as an installed package has.
        cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{name}/bytecode"}
        run = functools.partial(run_pytest, Path(name), **cached)
        pairs = [(run(), run("-p", "pytest_shardcheck")) for _ in range(PLAIN_RUNS)]
    return statistics.median(ours - plain for plain, ours in pairs)


def main() -> None:
    count = FILES * TESTS_IN_A_FILE
    spawn = timed("spawn", 1, 30)
    slow = {peer: timed(peer, 1, SAMPLE + 2).a_test for peer in ("torch", "colossalai")}
    continuous = timed("continuous", FILES, TESTS_IN_A_FILE)
    warm, tenfold = (timed("warm", files, TESTS_IN_A_FILE) for files in (FILES, 10 * FILES))
    fastest = min(continuous.whole, *(count * seconds for seconds in slow.values()))
    print("| measure | shardcheck | peer | ratio |\n|---|---|---|---|")
    for measure, ours, theirs in (
        ("`spawn`, beside `torch.multiprocessing.spawn`", spawn.a_test, slow["torch"]),
        ("`spawn`, beside `colossalai.testing.spawn`", spawn.a_test, slow["colossalai"]),
        ("a test on warm ranks, beside `MultiProcContinuousTest`", warm.a_test, continuous.a_test),
        (f"{count} tests in {FILES} files, beside the fastest peer", warm.whole, fastest),
    ):
        print(f"| {measure} | {ours:.3g} s | {theirs:.3g} s | {theirs / ours:.3g} times as fast |")
    print(f"| added to a run with no dist test | {1000 * added_to_a_plain_run():.0f} ms | | |")
    for measure, few, many in (
        ("seconds", warm.whole, tenfold.whole),
        ("MiB in the server and the ranks", warm.ranks_megabytes, tenfold.ranks_megabytes),
        ("MiB in pytest", warm.pytest_megabytes, tenfold.pytest_megabytes),
    ):
        print(
            f"| {10 * count} tests: {measure} | {many:.0f} | | {many / few:.2f} times {count}'s |"
        )


if __name__ == "__main__":
    main()
