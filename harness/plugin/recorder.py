"""Makes records of each test that is marked dist or starts ranks, and of its verdicts."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING

import pytest

from harness import ranks
from harness.case import Case
from harness.judge.verdict import CannotJudge
from harness.plugin.marker import is_dist, parameters
from harness.plugin.stored_run import StoredRun
from harness.plugin.summary import skip_reason
from harness.ranks.calls import call_listeners
from harness.results.record import Record, Standing

if TYPE_CHECKING:
    from harness.checks.result import Result

MESSAGE_LENGTH = 8000
_CANNOT_JUDGE = pytest.StashKey[bool]()


class _Test:
    """The records of the test at hand. It has none until `begin` is called."""

    def __init__(self, item: pytest.Item, run: StoredRun) -> None:
        self._item, self._run = item, run
        self._started: Record | None = None
        self._verdicts: dict[tuple[str, str], Record] = {}
        self.reports: list[pytest.TestReport] = []
        self.listening = ExitStack()

    def begin(self) -> None:
        if self._started:
            return
        from harness.checks.runner import listeners

        self._started = _unfinished(self._item)
        self._put(self._started)  # which stays if the run is killed
        listeners.append(self._hear)
        self.listening.callback(listeners.remove, self._hear)

    def end(self) -> None:
        if not (started := self._started):
            return
        own = self._verdicts.pop((started.id, started.backend), started)
        self._put(_concluded(own, self.reports, self._item))
        for record in self._verdicts.values():  # of `harness.check`, maybe expected to diverge
            if not record.is_sound and not any(report.failed for report in self.reports):
                self._put(replace(record, known=f"expected by {self._item.nodeid}"))

    def _hear(self, result: Result) -> None:
        from harness.checks.records import record_of_result

        record = record_of_result(result)
        key = record.id, record.backend
        if record.severity >= self._verdicts.get(key, record).severity:
            self._verdicts[key] = record
            self._put(record)

    def _put(self, record: Record) -> None:
        self._run.put(record, self._item.nodeid)


class Recorder:
    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._test: _Test | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        test = self._test = _Test(item, self._run)
        with test.listening:
            call_listeners.append(test.begin)
            test.listening.callback(call_listeners.remove, test.begin)
            if is_dist(item):
                test.begin()
            handled = yield
        self._test = None
        test.end()
        return handled

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and call.excinfo.errisinstance(CannotJudge):
            item.stash[_CANNOT_JUDGE] = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._test:
            self._test.reports.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A module that could not be imported ran none of its tests."""
        if report.failed:
            message = report.longreprtext[-MESSAGE_LENGTH:]
            self._run.put(Record(id=report.nodeid, outcome=Standing.FAILS, message=message))


def _unfinished(item: pytest.Item) -> Record:
    from harness.checks.records import record_of_case

    versions = {"torch": metadata.version("torch")}
    record = Record(id=item.nodeid, outcome=Standing.UNFINISHED, versions=versions)
    try:
        record = replace(record, backend=ranks.resolve_backend(), devices=ranks.describe_devices())
    except ranks.BackendUnavailable:  # which the test is about to meet, and to fail with
        return record
    case = parameters(item).get("case")
    if isinstance(case, Case) and "run_case" in getattr(item, "fixturenames", ()):
        return record_of_case(case, Standing.UNFINISHED)
    return record


def _concluded(record: Record, reports: list[pytest.TestReport], item: pytest.Item) -> Record:
    libraries = (value for name, value in item.user_properties if name == "shardcheck.library")
    told = {name: version for name, _, version in (str(text).partition(" ") for text in libraries)}
    record = replace(record, versions=told | record.versions)
    ending = next((report for report in reports if not report.passed), None)
    if ending is None:
        return record if record.ran else replace(record, outcome=Standing.PASSES)
    if ending.skipped and not hasattr(ending, "wasxfail"):
        return replace(record, outcome=Standing.SKIPPED, message=skip_reason(ending))

    text = ending.longreprtext[-MESSAGE_LENGTH:]
    known = "" if ending.failed else ending.wasxfail.removeprefix("reason: ") or "xfail"
    if text.startswith("[XPASS(strict)]"):
        outcome = record.outcome if record.ran else Standing.PASSES
        return replace(record, outcome=outcome, stale_ledger=True, message=text)
    if record.ran and not record.is_sound:
        return replace(record, known=known)
    outcome = Standing.CRASHES if record.case and not record.ran else Standing.FAILS
    if _CANNOT_JUDGE in item.stash:
        outcome = Standing.CANNOT_JUDGE
    return replace(record, outcome=outcome, known=known, message=text)
