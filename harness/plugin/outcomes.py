"""Turns a case's verdict, and what the ledger knows of it, into the outcome of a test."""

import dataclasses
from collections.abc import Sequence

import pytest
from torch.multiprocessing import ProcessRaisedException

from harness.case import Case
from harness.checks.result import Result
from harness.checks.runner import CannotRunHere, command_for, run_case, versions_of
from harness.engines.catalog import engine_class, why_unavailable
from harness.judge.verdict import CannotJudge, Divergence, Finding, Outcome
from harness.matrix.ledger import Bug, facts_of, reckon
from harness.matrix.signature import to_paste
from harness.ranks import RankDied, RanksTimedOut, resolve_backend, settings

_LABELS = {
    Outcome.AGREES: "agree with DDP",
    Outcome.DIVERGES: "DIVERGE",
    Outcome.CANNOT_JUDGE: "CANNOT BE JUDGED",
}


class CaseTest:
    def __init__(self, item: pytest.Item, ledger: Sequence[Bug]) -> None:
        self._item = item
        self._ledger = ledger

    def run(self, case: Case) -> None:
        __tracebackhide__ = True
        engine = engine_class(case.engine)
        if reason := why_unavailable(engine, case):
            pytest.skip(reason)
        backend = resolve_backend()
        bugs = [bug for bug in self._ledger if bug.applies(case, backend)]
        for library, version in versions_of(engine, case).items():
            self._tell("library", f"{library} {version}")
        timeout = min([settings.timeout, *(bug.timeout for bug in bugs if bug.timeout)])
        try:
            with settings.overridden(timeout=timeout):
                result = run_case(case)
        except CannotRunHere as error:
            pytest.skip(str(error))
        except (ProcessRaisedException, RankDied, RanksTimedOut) as error:
            known = [bug for bug in bugs if bug.explains_crash(error)]
            self._tell("summary", "crash as the ledger says" if known else "CRASH")
            self._item.add_report_section("call", "repeat", command_for(case))
            if known:
                self._expect_failure(known)
            raise
        for stand_in in result.stand_ins:
            self._tell("stand_in", stand_in)
        self._item.add_report_section("call", "verdict", str(result))
        self._conclude(result, bugs)

    def _conclude(self, result: Result, bugs: list[Bug]) -> None:
        __tracebackhide__ = True
        certain = [bug for bug in bugs if bug.must_show(result.case, result.backend)]
        verdict, facts = result.verdict, facts_of(result.case, result.backend)
        shown, absent, unexplained, doubts = reckon(verdict, bugs, certain, facts)
        if unexplained:
            self._tell("summary", _LABELS[Outcome.DIVERGES])
            raise Divergence(_beyond_the_ledger(result, unexplained, shown))
        if doubts or not verdict.baseline_holds:  # which no bug of the engine's explains
            self._tell("summary", _LABELS[Outcome.CANNOT_JUDGE])
            beside = [f"beside the known bug: {doubt}" for doubt in doubts or verdict.doubts]
            raise CannotJudge("\n".join([*(beside if verdict.findings else ()), str(result)]))
        label = "diverge as the ledger says" if shown else _LABELS[verdict.outcome]
        self._tell("summary", label + " and are not fully checked" * bool(verdict.doubts))
        if absent and not self._item.config.getoption("runxfail"):
            names = ", ".join(bug.id for bug in absent)
            message = f"[XPASS(strict)] the ledger expects {names}, which did not show:\n{result}"
            pytest.fail(message, pytrace=False)
        if shown:
            self._expect_failure(shown, verdict.doubts)
        result.require_agreement()

    def _expect_failure(self, bugs: Sequence[Bug], doubts: Sequence[str] = ()) -> None:
        """Under --runxfail, pytest makes this return."""
        reasons = [f"{bug.id}: {bug.title}" for bug in bugs]
        pytest.xfail("; ".join([*reasons, *(f"not checked: {doubt}" for doubt in doubts)]))

    def _tell(self, kind: str, text: str) -> None:
        self._item.user_properties.append((f"shardcheck.{kind}", text))


def _beyond_the_ledger(result: Result, new: Sequence[Finding], shown: Sequence[Bug]) -> str:
    """Of what is new alone, or a known bug's lines would hide it."""
    verdict = dataclasses.replace(result.verdict, findings=tuple(new))
    lines = [str(dataclasses.replace(result, verdict=verdict))]
    if alike := [bug.id for bug in shown if any(map(bug.names, new))]:
        lines.append(f"It does not fit the signature of {', '.join(alike)}.")
    return "\n".join([*lines, "For a ledger entry that excuses just this:", to_paste(new)])
