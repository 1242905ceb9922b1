"""Makes records of each test that is marked dist, starts ranks or asserts agreement."""

from __future__ import annotations

import re
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace

import pytest

from harness import notes, ranks
from harness.case import Case
from harness.judge.verdict import CannotJudge, Divergence
from harness.masking import masked
from harness.plugin.cases import ledger_of, matrix_case
from harness.plugin.races import RACES
from harness.plugin.repeating import command_of, releases_imported_by
from harness.plugin.stored_run import StoredRun
from harness.ranks.calls import call_listeners
from harness.ranks.diagnosis import rank_faults
from harness.results import assertions
from harness.results.known_bugs import KnownBug, reasons_in
from harness.results.record import RAN_WITHOUT, Record, Standing
from pytest_shardcheck.marker import is_dist, parameters
from pytest_shardcheck.tally import skip_reason

MESSAGE_LENGTH = 8000
_RAISED = pytest.StashKey[Standing]()
_STANDINGS = {CannotJudge: Standing.CANNOT_JUDGE, Divergence: Standing.DIVERGES}


class _Test:
    """The records of the test at hand. It has none until `begin` is called."""

    def __init__(self, item: pytest.Item, run: StoredRun) -> None:
        self._item, self._run = item, run
        self._started: Record | None = None
        self._verdicts: dict[tuple[str, str], Record] = {}
        self._assertions: list[assertions.Assertion] = []
        self.reports: list[pytest.TestReport] = []
        self.listening = ExitStack()

    def begin(self) -> None:
        if self._started:
            return
        from harness.run.result import listeners

        self._started = _unfinished(self._item, self._run)
        self._put(self._started)  # which stays if the run is killed
        listeners.append(self._hear)
        self.listening.callback(listeners.remove, self._hear)

    def end(self) -> None:
        if not (started := self._started):
            return
        own = self._verdicts.pop((started.id, started.backend), started)
        has_diverged = any(assertion.diverges for assertion in self._assertions)
        concluded = _concluded(own, self.reports, self._item, has_diverged)
        if raced := self._item.stash.get(RACES, None):
            concluded = replace(concluded.with_findings(raced), outcome=Standing.DIVERGES)
        concluded = _with_the_ledger(concluded, self._item)
        self._put(assertions.with_assertions(concluded, self._assertions))
        for record in self._verdicts.values():  # of `harness.check`, maybe expected to diverge
            if not record.is_sound and not any(report.failed for report in self.reports):
                known = concluded.known or f"expected by {self._item.nodeid}"
                self._put(replace(record, known=known, bugs=concluded.bugs))

    def hear_assertion(self, note: str) -> None:
        self.begin()
        self._assertions.append(assertions.Assertion.heard(note))

    def _hear(self, record: Record) -> None:
        if self._started and matrix_case(self._item):  # which may run without a lacked option
            record = replace(record, id=self._started.id, typed_id=self._started.typed_id)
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
            notes.takers[assertions.NOTE] = test.hear_assertion
            test.listening.callback(notes.takers.pop, assertions.NOTE, None)
            if is_dist(item) or item.config.getoption("dist_store_all"):
                test.begin()
            handled = yield
        self._test = None
        test.end()
        return handled

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if error := call.excinfo and call.excinfo.value:
            for kind, standing in _STANDINGS.items():  # the last wins
                on_a_rank = any(fault.is_instance_of(kind) for fault in rank_faults(error))
                # A case whose ranks cannot judge it has crashed, as the ledger sees it.
                if isinstance(error, kind) or (on_a_rank and not matrix_case(item)):
                    item.stash[_RAISED] = standing

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._test:
            self._test.reports.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A module that could not be imported ran none of its tests."""
        if report.failed:
            message = _message_of(report)
            self._run.put(Record(id=report.nodeid, outcome=Standing.FAILS, message=message))


def _unfinished(item: pytest.Item, run: StoredRun) -> Record:
    from harness.run.records import record_of_case

    try:
        backend, devices = ranks.resolve_backend(), ranks.describe_devices()
    except ranks.BackendUnavailable:  # which the test is about to meet, and to fail with
        backend = devices = ""
    if backend and (own := matrix_case(item)):
        return record_of_case(own, Standing.UNFINISHED)
    case = parameters(item).get("case")
    compares = backend and "compare_case" in getattr(item, "fixturenames", ())
    return Record(
        id=case.id if compares and isinstance(case, Case) else item.nodeid,
        outcome=Standing.UNFINISHED,
        command=command_of(item, run.repository),
        versions=releases_imported_by(item),
        backend=backend,
        devices=devices,
    )


def _message_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Masked first, since the cut may part a secret from the name that gives it away."""
    return masked(report.longreprtext)[-MESSAGE_LENGTH:]


def _told(item: pytest.Item, kind: str) -> list[str]:
    return [str(value) for name, value in item.user_properties if name == f"shardcheck.{kind}"]


def _with_the_ledger(record: Record, item: pytest.Item) -> Record:
    """What a report cannot look up later: a user's own entries, and which faults they explain."""
    if record.known and item.config.getoption("dist_ledger"):
        named = {name for name, _ in reasons_in(record.known)}
        bugs = (bug for bug in ledger_of(item.config) if bug.id in named)
        record = replace(record, bugs=tuple(map(KnownBug.of, bugs)))
    if new := _told(item, "unexplained"):
        faults = (
            fault._replace(
                is_known=f"{fault.quantity} ({fault.situation}): {fault.cause}" not in new
            )
            for fault in record.faults
        )
        record = replace(record, faults=tuple(faults))
    return record


def _concluded(
    record: Record, reports: list[pytest.TestReport], item: pytest.Item, has_diverged: bool
) -> Record:
    libraries = (text.partition(" ") for text in _told(item, "library"))
    told = {name: version for name, _, version in libraries}
    record = replace(record, versions=told | record.versions)
    ending = next((report for report in reports if not report.passed), None)
    if ending is None:
        return record if record.ran else replace(record, outcome=Standing.PASSES)
    if ending.skipped and not hasattr(ending, "wasxfail"):
        return replace(record, outcome=Standing.SKIPPED, message=skip_reason(ending))

    text = _message_of(ending)
    known = "" if ending.failed else ending.wasxfail.removeprefix("reason: ") or "xfail"
    if text.startswith("[XPASS(strict)]"):
        outcome = record.outcome if record.ran else Standing.PASSES
        return replace(record, outcome=outcome, stale_ledger=True, message=text)
    if record.ran and not record.is_sound:
        lacked = re.findall(f"{RAN_WITHOUT}.*", text)[:1]
        return replace(record, known=known, message="\n".join([record.message, *lacked]))
    outcome = Standing.CRASHES if record.case and not record.ran else Standing.FAILS
    raised = item.stash.get(_RAISED, outcome)
    # A divergence that `check` or `compare` raised is in a record of its own.
    outcome = raised if raised is Standing.CANNOT_JUDGE or has_diverged else outcome
    return replace(record, outcome=outcome, known=known, message=text)
