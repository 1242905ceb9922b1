"""``--dist-results``: stores each dist test's outcome, from the process that ran it."""

from pathlib import Path

import pytest

from harness.ranks.nodes import nodes


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("shardcheck").addoption
    add("--dist-results", type=Path, metavar="DIR", help="store each verdict in this folder")
    add("--dist-row", default="", metavar="NAME", help="name this environment in those results")


@pytest.hookimpl(trylast=True)  # after the nodes have met
def pytest_configure(config: pytest.Config) -> None:
    if (folder := config.getoption("dist_results")) is None or nodes.index > 0:
        return
    from harness.case import UsageError
    from harness.plugin.recorder import Recorder
    from harness.results.store import Store

    try:
        store = Store(config.invocation_params.dir / folder.expanduser())
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(Recorder(store, config.getoption("dist_row")))
