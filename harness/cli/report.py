"""Write one self-contained page of a set of results."""

import argparse
import sys
from pathlib import Path

from harness.report.changes import Since
from harness.report.page import write_page
from harness.results.diff import Diff
from harness.results.store import read_results
from harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit status: 0 written, 2 not written, or written without a damaged file"
    add = parser.add_argument
    add("results", type=Path, metavar="DIR", help="the results in it and in all folders below")
    add("--since", type=Path, metavar="OLD", help="earlier results: show first what changed")
    add("-o", "--output", type=Path, metavar="FILE", help="default: DIR/report.html")


def run(arguments: argparse.Namespace) -> int:
    file = (arguments.output or arguments.results / "report.html").expanduser()
    before = read_results(arguments.since) if arguments.since else []
    records = read_results(arguments.results)
    damaged = {record.id: record.message for record in (*before, *records) if record.is_damaged}
    for name, problem in damaged.items():
        print(f"shardcheck: {name}: {problem}", file=sys.stderr)
    write_page(records, file, Since(before, Diff(before, records)) if before else None)
    print(file)
    return Status.WRONG_USAGE if damaged else Status.OK
