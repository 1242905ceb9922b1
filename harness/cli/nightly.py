"""Run each row of nightly.toml, write one report, and compare with the night before."""

import argparse
from pathlib import Path

from harness.case import require_known
from harness.nightly.nights import Night
from harness.nightly.rows import read_rows
from harness.nightly.running import run_row
from harness.report.changes import Since
from harness.report.page import write_page
from harness.results.diff import Diff
from harness.results.files import write_whole
from harness.results.store import read_results
from harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit status: 0 all is well, 1 a failure or a regression, 2 wrong usage"
    add = parser.add_argument
    add("--file", type=Path, default=Path("nightly.toml"), help="default: %(default)s")
    add("--rows", nargs="*", default=[], metavar="NAME", help="default: all")
    add("--home", type=Path, default=Path(".nightly"), help="for environments and results")
    add("--workers", type=int, default=0, metavar="N", help="pytest's -n")
    add("pytest", nargs="*", metavar="-- PYTEST_ARGUMENT")


def run(arguments: argparse.Namespace) -> int:
    rows = {row.name: row for row in read_rows(arguments.file.expanduser())}
    for name in arguments.rows:
        require_known("row", name, rows)
    names = list(dict.fromkeys(arguments.rows or rows))

    home = arguments.home.expanduser().absolute()
    night, passed = Night(home, arguments.pytest), {}
    workers = ["-n", str(arguments.workers), "--dist", "worksteal"] if arguments.workers > 0 else []
    for_pytest = [*workers, *arguments.pytest]
    for name in names:
        print(f"\n===== row {name} =====", flush=True)
        environment = home / "environments" / name
        passed[name] = run_row(rows[name], environment, night.folder / name, for_pytest)
        night.end(name)

    tonight = read_results(night.folder)
    before = [record for name in names for record in night.night_before(name)]
    diff = Diff(before, tonight)
    write_page(tonight, night.folder / "report.html", Since(before, diff) if before else None)
    title = "since the night before" if before else "with no night before to compare with"
    lines = [f"===== {title} =====", *diff.lines()]
    lines += [f"row {name}: {'passed' if passed[name] else 'FAILED'}" for name in names]
    summary = "\n".join([*lines, f"report: {night.folder / 'report.html'}"])
    print(f"\n{summary}")
    write_whole(night.folder / "summary.txt", f"{summary}\n")
    is_sound = all(passed.values()) and not diff.has_regression and not diff.has_damage
    return Status.OK if is_sound else Status.FAILED
