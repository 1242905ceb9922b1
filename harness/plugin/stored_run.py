"""Stores a pytest run's records, and one of the run itself unless it came to a proper end."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from harness.plugin.cases import TIER_IDS
from harness.results.arrays import write_arrays
from harness.results.files import NotWritten
from harness.results.record import WHOLE_RUN, Record, Standing
from harness.results.store import Store

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

RUN_ID = "dist_run_id"
_NOT_WRITTEN = "dist_not_written"
_ENDED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class StoredRun:
    def __init__(self, config: pytest.Config, store: Store) -> None:
        self._config, self._store = config, store
        self.repository = store.checkout.top
        self._row = config.getoption("dist_row") or ""
        self._is_worker = hasattr(config, "workerinput")
        self._not_written: list[str] = []
        name = WHOLE_RUN + f", shard {store.run.shard}" * bool(store.run.shard)
        self._whole = Record(
            id=name, row=self._row, outcome=Standing.UNFINISHED, backend=store.run.backend
        )

    def put(self, record: Record, test: str = "") -> None:
        """The tests go on without their results, and the run fails at its end."""
        try:
            self._store.put(replace(record, row=self._row), test)
        except NotWritten as error:
            self._not_written.append(str(error))

    def fail(self, why: str) -> None:
        self.put(replace(self._whole, outcome=Standing.FAILS, message=why))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if not self._is_worker:
            self.put(self._whole)  # which stays if the run is killed
        if self._not_written:
            raise pytest.UsageError(self._not_written[0])

    def pytest_collection_finish(self) -> None:
        if ids := self._config.stash.get(TIER_IDS, None):
            try:
                write_arrays(self._store.folder, self._config.getoption("dist_tier"), ids)
            except NotWritten as error:
                self._not_written.append(str(error))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[RUN_ID] = self._store.run.id

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._not_written += getattr(node, "workeroutput", {}).get(_NOT_WRITTEN, [])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_NOT_WRITTEN] = self._not_written
        elif self._not_written:
            self.fail(self._loss())
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif session.exitstatus not in _ENDED:
            self.fail(f"pytest stopped early, with status {int(session.exitstatus)}")
        elif session.shouldfail:  # as by -x
            self.fail(f"pytest stopped early: {session.shouldfail}")
        elif not any(record.ran for record in self._store.records()):
            self.fail("it ran no dist test")
        else:
            self._store.remove(self._whole)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._not_written:
            terminalreporter.line(f"--dist-results: {self._loss()}", red=True, bold=True)

    def _loss(self) -> str:
        return f"not all results were stored: {self._not_written[0]}"
