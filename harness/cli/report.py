"""Write one self-contained page of a set of results."""

import argparse
import sys
from pathlib import Path

from harness.report.page import write_page
from harness.results.store import read_results
from harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit status: 0 written, 2 not written, or written without a damaged file"
    add = parser.add_argument
    add("results", type=Path, metavar="DIR", help="the results in it and in all folders below")
    add("-o", "--output", type=Path, metavar="FILE", help="default: DIR/report.html")


def run(arguments: argparse.Namespace) -> int:
    file = (arguments.output or arguments.results / "report.html").expanduser()
    records = read_results(arguments.results)
    damaged = [record for record in records if record.is_damaged]
    for record in damaged:
        print(f"shardcheck: {record.id}: {record.message}", file=sys.stderr)
    write_page(records, file)
    print(file)
    return Status.WRONG_USAGE if damaged else Status.OK
