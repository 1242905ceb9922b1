"""Write one self-contained page of a set of results."""

import argparse
from pathlib import Path

from harness.report.page import write_page
from harness.results.store import read_results
from harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="DIR", help="the results in it and in all folders below")
    add("-o", "--output", type=Path, metavar="FILE", help="default: DIR/report.html")


def run(arguments: argparse.Namespace) -> int:
    file = (arguments.output or arguments.results / "report.html").expanduser()
    write_page(read_results(arguments.results), file)
    print(file)
    return Status.OK
