"""Runs a seeded sample of another library's tests on our ranks, and under its own launcher.

    python -m benchmarks.other_suites DeepSpeed/tests unit/runtime/zero --sample 20

Both runs have the same emulated GPUs. A run's time is all of it, with pytest's start. The library
and whatever its tests import must be installed: this fetches and builds nothing.
"""

import argparse
import json
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import outcome_log
from harness import emulated

ROOT = Path(__file__).parents[1]
PLUGIN = "other_suites_outcome_log"
#: From the best to the worst. Of a test's phases, subtests and ranks, the worst counts.
OUTCOMES = ("passed", "xfailed", "skipped", "failed", "not run")
REASON_WIDTH = 160


class Ending(NamedTuple):
    outcome: str
    reason: str = ""
    seconds: float = 0.0


class Run(NamedTuple):
    seconds: float
    endings: dict[str, Ending]


class Suite:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        shutil.copy(outcome_log.__file__, folder / f"{PLUGIN}.py")
        self.ours = [sys.executable, "-m", "pytest", "-p", "pytest_shardcheck"]
        self.ours += ["--dist-backend=emulated", *shlex.split(options.our_flags)]
        self.theirs = [sys.executable, "-m", "harness.emulated", sys.executable]
        self.theirs += [*shlex.split(options.their_launcher), "-p", "no:pytest_shardcheck"]

    def collect(self) -> dict[str, str]:
        """By each test's id, the argument that names it to pytest."""
        lines = self._pytest("collection", [*self.ours, "--collect-only"], self._options.paths)
        for line in lines:
            if "outcome" in line:
                print(f"{line['outcome']} at collection: {line['test']}: {_short(line['reason'])}")
        return {line["test"]: line["argument"] for line in lines if "argument" in line}

    def run(self, name: str, command: Sequence[str], tests: dict[str, str]) -> Run:
        start = time.perf_counter()
        lines = self._pytest(name, command, list(tests.values()))
        seconds = time.perf_counter() - start
        reports = [line for line in lines if "outcome" in line]
        reports.sort(key=lambda line: OUTCOMES.index(line["outcome"]))
        worst = {
            line["test"]: Ending(line["outcome"], line["reason"], line.get("seconds", 0.0))
            for line in reports
        }
        return Run(seconds, {test: worst.get(test, Ending("not run")) for test in tests})

    def _pytest(self, name: str, command: Sequence[str], tests: Sequence[str]) -> list[Any]:
        log = self._folder / f"{name}.jsonl"
        log.write_text("")
        path = [str(self._folder), os.environ.get("PYTHONPATH"), str(ROOT)]
        variables = {
            outcome_log.VARIABLE: str(log),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        flags = ["-p", PLUGIN, "-p", "no:cacheprovider", *shlex.split(self._options.flags)]
        with open(self._folder / f"{name}.txt", "w") as output:
            try:
                subprocess.run(
                    [*command, *flags, *tests],
                    cwd=self._options.checkout,
                    env=os.environ | variables,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=self._options.timeout,
                )
            except subprocess.TimeoutExpired:
                print(f"{name}: stopped after {self._options.timeout} s")
        return [json.loads(line) for line in log.read_text().splitlines()]


def sample_of(tests: dict[str, str], size: int, seed: int) -> dict[str, str]:
    """In the suite's order. A larger sample with the same seed holds the smaller one."""
    shuffled = sorted(tests)
    random.Random(seed).shuffle(shuffled)
    chosen = set(shuffled[:size])
    return {test: argument for test, argument in tests.items() if test in chosen}


def print_outcomes(title: str, run: Run) -> None:
    counts = Counter(ending.outcome for ending in run.endings.values())
    listed = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES if counts[outcome])
    print(f"{title}: {listed}, in {run.seconds:.0f} s", flush=True)
    skips = Counter(_short(e.reason) for e in run.endings.values() if e.outcome == "skipped")
    for reason, count in skips.most_common():
        print(f"  {count} skipped: {reason}")
    for test, ending in run.endings.items():
        if ending.outcome == "failed":
            print(f"  failed: {test}: {_short(ending.reason)}")


def print_comparison(ours: Run, theirs: Run) -> None:
    differing = [t for t in ours.endings if ours.endings[t].outcome != theirs.endings[t].outcome]
    print(f"the two disagree on {len(differing)} of {len(ours.endings)} tests")
    for test in differing:
        here, there = ours.endings[test].outcome, theirs.endings[test].outcome
        print(f"  {test}: {here} on our ranks, {there} under its own launcher")
    if any(e.outcome == "not run" for run in (ours, theirs) for e in run.endings.values()):
        print("the times cannot be compared, since a run left out some tests")
    else:
        print(f"our ranks are {theirs.seconds / ours.seconds:.1f} times as fast")
    pairs = zip(ours.endings.values(), theirs.endings.values(), strict=True)
    passed = [(here, there) for here, there in pairs if here.outcome == there.outcome == "passed"]
    if ratios := sorted(there.seconds / here.seconds for here, there in passed):
        least, median, most = ratios[0], statistics.median(ratios), ratios[-1]
        print(f"a passing test alone: {median:.1f} times, from {least:.1f} to {most:.1f}")


def _short(reason: str) -> str:
    return reason[:REASON_WIDTH]


def _parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("checkout", type=Path, help="the folder to run pytest in")
    parser.add_argument("paths", nargs="+", help="the suite's files or folders, from there")
    parser.add_argument("--sample", type=int, default=20, help="how many tests (default: 20)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flags", default="", help="pytest's, for both runs")
    parser.add_argument("--our-flags", default="", help="pytest's, for the run on our ranks")
    parser.add_argument(
        "--their-launcher",
        default="-m pytest",
        help="Python's arguments, as in '-m torch.distributed.run --nproc-per-node=8 -m pytest'",
    )
    parser.add_argument("--only-ours", action="store_true", help="leave out its own launcher")
    parser.add_argument("--timeout", type=int, default=3600, help="seconds for each run")
    parser.add_argument("--keep", type=Path, help="a folder for pytest's output")
    return parser


def main() -> None:
    options = _parser().parse_args()
    emulated.build()  # or the first run would pay for it
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        suite = Suite(options, folder)
        collected = suite.collect()
        if not collected:
            sys.exit(f"no test was collected:\n{(folder / 'collection.txt').read_text()[-3000:]}")
        tests = sample_of(collected, options.sample, options.seed)
        print(f"{len(tests)} of {len(collected)} tests, with seed {options.seed}", flush=True)
        ours = suite.run("ours", suite.ours, tests)
        print_outcomes("on our ranks", ours)
        if not options.only_ours:
            theirs = suite.run("theirs", suite.theirs, tests)
            print_outcomes("under its own launcher", theirs)
            print_comparison(ours, theirs)


if __name__ == "__main__":
    main()
