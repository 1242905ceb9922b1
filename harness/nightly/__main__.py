"""Runs each row in its own environment, writes one report, and compares with the night before."""

import argparse
import sys
from pathlib import Path

from harness.case import UsageError, require_known
from harness.nightly.nights import Night
from harness.nightly.rows import read_rows
from harness.nightly.running import run_row
from harness.report.page import write_page
from harness.results.diff import Diff
from harness.results.files import write_whole
from harness.results.store import read_results
from harness.status import Status


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m harness.nightly", description=__doc__)
    add = parser.add_argument
    add("--file", type=Path, default=Path("ci/nightly.toml"), help="the rows")
    add("--home", type=Path, default=Path(".nightly"), help="for environments and results")
    add("--rows", nargs="*", default=[], metavar="NAME", help="default: all")
    add("--workers", default="0", metavar="N", help="pytest's -n")
    add("pytest", nargs="*", metavar="-- PYTEST_ARGUMENT")
    arguments = parser.parse_args(words)
    rows = {row.name: row for row in read_rows(arguments.file)}
    for name in arguments.rows:
        require_known("row", name, rows)
    names = list(dict.fromkeys(arguments.rows or rows))

    home = arguments.home.expanduser().absolute()
    night, passed = Night(home, arguments.pytest), {}
    for name in names:
        print(f"\n===== row {name} =====", flush=True)
        for_pytest = ["-n", arguments.workers, "--dist", "worksteal", *arguments.pytest]
        environment = home / "environments" / name
        passed[name] = run_row(rows[name], environment, night.folder / name, for_pytest)
        night.end(name)

    tonight = read_results(night.folder)
    before = [record for name in names for record in night.night_before(name)]
    diff = Diff(before, tonight)
    write_page(tonight, night.folder / "report.html")
    title = "since the night before" if before else "with no night before to compare with"
    lines = [f"===== {title} =====", *diff.lines()]
    lines += [f"row {name}: {'passed' if passed[name] else 'FAILED'}" for name in names]
    summary = "\n".join([*lines, f"report: {night.folder / 'report.html'}"])
    print(f"\n{summary}")
    write_whole(night.folder / "summary.txt", f"{summary}\n")
    is_sound = all(passed.values()) and not diff.has_regression and not diff.has_damage
    return Status.OK if is_sound else Status.FAILED


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UsageError as error:
        print(f"shardcheck: {error}", file=sys.stderr)
        sys.exit(Status.WRONG_USAGE)
