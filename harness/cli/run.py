"""Run the installed suites with pytest, from any folder. All arguments go to pytest."""

import argparse
import os
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="PYTEST_ARGUMENT")


def run(arguments: argparse.Namespace) -> int:
    import pytest

    import suites

    class OnlyDist:
        def pytest_configure(self, config: pytest.Config) -> None:
            # No sooner: pytest must import its plugin.
            from pytest_shardcheck.asking import ONLY_DIST

            config.stash[ONLY_DIST] = True

    folder = Path(suites.__file__).parent
    # No project's pytest settings apply, and test ids are those of a checkout.
    own = ["-c", os.devnull, "--rootdir", str(folder.parent), "--confcutdir", str(folder)]
    own += ["-o", f"cache_dir={Path('.pytest_cache').absolute()}", "-p", "harness.plugin"]
    return int(pytest.main([*own, "-m", "dist", str(folder), *arguments.words], [OnlyDist()]))
