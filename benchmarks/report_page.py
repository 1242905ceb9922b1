"""Times the report of a whole night, which it makes of copies of the results that it is given.

make dist ARGS=--dist-results=smoke && python -m benchmarks.report_page smoke
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil
from playwright.sync_api import Page

from benchmarks.browser import chromium
from harness.report.page import write_page
from harness.results.record import Record
from harness.results.store import read_results

ROWS = ("oldest", "pinned", "newest")
RESULTS, REPEATS, GOAL = 13_000, 5, 3.0
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def night_of(real: Sequence[Record]) -> Iterator[Record]:
    """Each copy has errors of its own, or the page would compress better than a real one."""
    draw = random.Random(0).uniform
    copies = itertools.product(range(RESULTS), real, ROWS)
    for copy, record, row in itertools.islice(copies, RESULTS):
        own = (
            m._replace(error=m.error * draw(0.8, 1), bound=m.bound * draw(1, 1.2))
            for m in record.measures
        )
        yield replace(record, id=f"{record.id}-copy:{copy}", row=row, measures=tuple(own))


def browser_cpu_seconds() -> float:
    """Which other work on the machine changes far less than it does the time on the clock."""
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


def timed_visit(page: Page, file: Path) -> Iterator[tuple[str, float]]:
    actions = {
        "open the page": (lambda: page.goto(file.as_uri()), ".entry"),
        "search": (lambda: page.fill("#search", "diverges gradient"), "#clear"),
        "open a case": (lambda: page.dispatch_event(".entry", "click"), "#tensors"),
    }
    page.wait_for_timeout(3000)  # a new window goes on starting up, which is no cost of the page
    for name, (act, awaited) in actions.items():
        cpu, start = browser_cpu_seconds(), time.perf_counter()
        act()
        page.wait_for_selector(awaited)
        page.evaluate(PAINTED)
        yield name, time.perf_counter() - start
        yield f"{name}, in CPU time", browser_cpu_seconds() - cpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="of a real run, with a wrong gradient in it")
    records = list(night_of(read_results(parser.parse_args().results)))
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        start = time.perf_counter()
        write_page(records, file := Path(folder, "report.html"))
        taken, size = time.perf_counter() - start, file.stat().st_size
        measures = sum(len(record.measures) for record in records)
        print(f"{len(records):,} results with {measures:,} errors, in {len(ROWS)} rows")
        print(f"write the page: {taken:.1f} s, {size / 1e6:.0f} MB")
        for _ in range(REPEATS):
            with browser.new_context() as context:
                for name, taken in timed_visit(context.new_page(), file):
                    seconds[name].append(taken)
    for name, own in seconds.items():
        print(f"{name}: median {statistics.median(own):.2f} s, slowest {max(own):.2f} s")
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return int(statistics.median(seconds["open the page"]) > GOAL)


if __name__ == "__main__":
    raise SystemExit(main())
