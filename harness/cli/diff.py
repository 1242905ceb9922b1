"""List what newly diverges, was fixed, drifted or no longer runs, between two sets of results."""

import argparse
from pathlib import Path

from harness.results.diff import Diff
from harness.results.store import read_results
from harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit status: 0 no regression, 1 a regression, 2 wrong usage or a damaged file"
    parser.add_argument("before", type=Path, metavar="DIR", help="the earlier results")
    parser.add_argument("after", type=Path, metavar="DIR", help="the later results")


def run(arguments: argparse.Namespace) -> int:
    diff = Diff(read_results(arguments.before), read_results(arguments.after))
    print(*diff.lines(), sep="\n")
    if diff.has_regression:
        return Status.FAILED
    return Status.WRONG_USAGE if diff.has_damage else Status.OK
