"""``--dist-results``: makes this run a store, which xdist's workers share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from harness import ranks
from harness.case import UsageError
from harness.ranks.nodes import nodes
from pytest_shardcheck.asking import runs_tests

if TYPE_CHECKING:
    from harness.plugin.stored_run import StoredRun

_NAME = "shardcheck-stored-run"


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """A run that is refused, as for want of its GPU, must not leave the last one's standing."""
    try:
        return (yield)
    except pytest.UsageError as error:
        if _stores(config):
            with contextlib.suppress(UsageError):
                (config.pluginmanager.get_plugin(_NAME) or _stored_run(config)).fail(str(error))
        raise


@pytest.hookimpl(trylast=True)  # after the nodes have met
def pytest_configure(config: pytest.Config) -> None:
    if not _stores(config):
        return
    from harness.plugin.recorder import Recorder

    try:
        run = _stored_run(config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(run, _NAME)
    config.pluginmanager.register(Recorder(run))


def _stores(config: pytest.Config) -> bool:
    return config.getoption("dist_results") is not None and nodes.index == 0 and runs_tests(config)


def _stored_run(config: pytest.Config) -> StoredRun:
    from harness.plugin.stored_run import RUN_ID, StoredRun
    from harness.results.run import Run, new_run_id
    from harness.results.store import Store

    run = Run(
        id=getattr(config, "workerinput", {}).get(RUN_ID) or new_run_id(),
        backend=_backend(config.getoption("dist_backend") or ranks.settings.backend),
        shard="/".join(map(str, config.getoption("dist_shard") or ())),
    )
    folder = config.invocation_params.dir / config.getoption("dist_results").expanduser()
    # The root of `shardcheck run` is wherever the suites are installed.
    tested = [] if config.inipath == Path(os.devnull) else [config.rootpath]
    return StoredRun(config, Store(folder, run, tested))


def _backend(asked: str) -> str:
    try:
        return ranks.resolve_backend() if asked == "auto" else asked
    except ranks.BackendUnavailable:
        return ""
