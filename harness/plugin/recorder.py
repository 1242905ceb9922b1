"""Makes records of a dist test's reports, and of the verdicts that it reached."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING

import pytest

from harness import ranks
from harness.case import Case
from harness.judge.verdict import CannotJudge
from harness.plugin.marker import is_dist, parameters
from harness.plugin.summary import skip_reason
from harness.results.record import Record, Standing
from harness.results.store import Store

if TYPE_CHECKING:
    from harness.checks.result import Result

MESSAGE_LENGTH = 8000
_CANNOT_JUDGE = pytest.StashKey[bool]()


class Recorder:
    def __init__(self, store: Store, row: str) -> None:
        self._store, self._row = store, row
        self._reports: list[pytest.TestReport] | None = None  # of the dist test at hand

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not is_dist(item):
            return (yield)
        from harness.checks.records import record_of_result
        from harness.checks.runner import listeners

        started, verdicts = _unfinished(item), {}

        def hear(result: Result) -> None:
            verdicts[result.case.id] = record_of_result(result)
            self._put(verdicts[result.case.id])

        self._put(started)  # which stays if the run is killed
        reports: list[pytest.TestReport] = []
        self._reports = reports
        listeners.append(hear)
        try:
            handled = yield
        finally:
            listeners.remove(hear)
            self._reports = None
        self._put(_concluded(verdicts.pop(started.id, started), reports, item))
        for record in verdicts.values():  # of `harness.check`, whose test may expect a divergence
            if not record.is_sound and not any(report.failed for report in reports):
                self._put(replace(record, known=f"expected by {item.nodeid}"))
        return handled

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and call.excinfo.errisinstance(CannotJudge):
            item.stash[_CANNOT_JUDGE] = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._reports is not None:
            self._reports.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A module that could not be imported ran none of its tests."""
        record = Record(id=report.nodeid, row=self._row, outcome=Standing.FAILS)
        if report.failed:
            self._put(replace(record, message=report.longreprtext[-MESSAGE_LENGTH:]))
        else:
            self._store.remove(record)

    def _put(self, record: Record) -> None:
        self._store.put(replace(record, row=self._row))


def _unfinished(item: pytest.Item) -> Record:
    from harness.checks.records import record_of_case

    case = parameters(item).get("case")
    if isinstance(case, Case) and "run_case" in getattr(item, "fixturenames", ()):
        return record_of_case(case, Standing.UNFINISHED)
    return Record(
        id=item.nodeid,
        outcome=Standing.UNFINISHED,
        versions={"torch": metadata.version("torch")},
        backend=ranks.resolve_backend(),
        devices=ranks.describe_devices(),
    )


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
