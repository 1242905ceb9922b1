"""Fills in the run-wide settings from the ``--dist-*`` flags."""

from contextlib import ExitStack

import pytest

from harness import ranks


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
