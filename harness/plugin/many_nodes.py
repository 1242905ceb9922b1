"""Under torchrun: every node runs every test, the first one reports, and all end alike."""

import os
from collections.abc import Generator

import pytest

from harness.ranks import RanksError
from harness.ranks.nodes import Meeting, nodes
from pytest_shardcheck.marker import is_dist

_SEVERITY = {"passed": 0, "skipped": 2, "failed": 3}
_ECHO = 1


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput") or os.environ.get("LOCAL_WORLD_SIZE") != "1":
        return
    nodes.join()
    if nodes.count > 1 and config.getoption("numprocesses", None):
        raise pytest.UsageError("under torchrun all nodes run each test together: leave out -n")
    if nodes.count > 1:
        config.pluginmanager.register(InStep(), "shardcheck-nodes")
    if nodes.index > 0:
        config.option.xmlpath = None


def pytest_collection_finish(session: pytest.Session) -> None:
    """Several pytests on each node are the user's own launch, unless they ask for ranks."""
    if any(map(is_dist, session.items)):
        try:
            nodes.join()
        except RanksError as error:
            raise pytest.UsageError(str(error)) from None


class InStep:
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._silence(session)

    def _silence(self, session: pytest.Session) -> None:
        if nodes.index > 0 and session.config.pluginmanager.has_plugin("terminalreporter"):
            nowhere = open(os.devnull, "w")  # noqa: SIM115 (written to until pytest ends)
            session.config.get_terminal_writer()._file = nowhere

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._silence(session)  # if only the collected tests have asked for ranks
        tests = _or_exit([item.nodeid for item in session.items])
        if other := next((node for node, own in enumerate(tests) if own != tests[0]), None):
            pytest.exit(f"node {other} collected other tests than node 0, or in another order", 4)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Each phase ends everywhere as it did on the node where it went worst."""
        report = yield
        text = report.longrepr if isinstance(report.longrepr, tuple) else report.longreprtext
        parted = "NodesParted" in report.longreprtext  # only an echo of what stopped another node
        severity = _ECHO if parted else _SEVERITY[report.outcome]
        endings = _or_exit((severity, report.outcome, text, getattr(report, "wasxfail", None)))
        node = max(range(nodes.count), key=lambda node: (endings[node][0], node == nodes.index))
        if node != nodes.index:
            _, report.outcome, text, wasxfail = endings[node]
            report.longrepr = text if isinstance(text, tuple) else f"on node {node}:\n{text}"
            vars(report).pop("wasxfail", None)
            if wasxfail is not None:
                report.wasxfail = wasxfail
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        session.exitstatus = nodes.leave(int(session.exitstatus))


def _or_exit(value: object) -> list:
    try:
        return nodes.gather(value, Meeting.AFTER_A_TEST)
    except RanksError as error:
        pytest.exit(str(error), 1)
