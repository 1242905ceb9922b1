"""The ``--dist-*`` flags, and the run-wide settings that they fill in."""

import argparse
from contextlib import ExitStack

import pytest

from harness import ranks
from harness.ranks.config import BACKEND_HELP, BACKENDS


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardcheck", "distributed tests (shardcheck)")
    group.addoption(
        "--dist-backend",
        choices=BACKENDS,
        help=BACKEND_HELP,
    )
    group.addoption(
        "--dist-tier",
        choices=("smoke", "full", "nightly"),
        default="smoke",
        help="how much of the matrix to run (default: smoke)",
    )
    group.addoption(
        "--dist-timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"for each test or spawn; a marker's own wins (default: {ranks.settings.timeout:g})",
    )
    group.addoption("--dist-fresh", action="store_true", help="start new ranks for every test")
    group.addoption(
        "--dist-require",
        action="store_true",
        help="fail the run if a dist test is skipped, or if ranks share a GPU",
    )
    group.addoption(
        "--dist-share-gpus",
        action="store_true",
        help="under --dist-require, accept ranks that share a GPU",
    )
    group.addoption(
        "--dist-accept-skip",
        action="append",
        default=[],
        metavar="TEXT",
        help="under --dist-require, accept the skips whose reason holds this text",
    )
    group.addoption(
        "--dist-debug",
        type=int,
        metavar="RANK",
        help="with -s: open pdb on this rank at breakpoint() and at an exception",
    )
    group.addoption(
        "--dist-max-world-size",
        type=_world_size,
        metavar="N",
        help="deselect the dist tests that need more ranks, and count them",
    )
    group.addoption(
        "--dist-shard",
        type=_shard,
        metavar="I/N",
        help="run the I-th of N even parts of the selected tests, counting from 1",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    flags = {name: config.getoption(f"dist_{name}") for name in ("backend", "timeout", "fresh")}
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    cleanup.enter_context(ranks.settings.overridden(**{k: v for k, v in flags.items() if v}))
    if (rank := config.getoption("dist_debug")) is not None:
        if config.getoption("capture") != "no" or config.getoption("numprocesses", None):
            raise pytest.UsageError("--dist-debug needs the terminal: add -s, and leave out -n")
        cleanup.enter_context(ranks.settings.overridden(debug_rank=rank))


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _shard(text: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in text.partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, as in 1/4")
    return int(index), int(count)


def _world_size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
