"""Turns a case's verdict, and what the ledger knows of it, into the outcome of a test."""

import dataclasses
from collections.abc import Sequence

import pytest
from torch.multiprocessing import ProcessRaisedException

from harness.case import Case
from harness.engines.catalog import declarations_of, engine_class, missing_library, why_unavailable
from harness.judge.verdict import CannotJudge, Divergence, Finding, Outcome
from harness.ledger.bugs import Bug, explain, facts_of
from harness.ledger.fitting import fitting
from harness.ledger.signature import to_paste
from harness.ranks import RankDied, RanksTimedOut, resolve_backend, settings
from harness.ranks.devices import gpu_names
from harness.results.record import RAN_WITHOUT, REST_AGREES, REST_IS_KNOWN
from harness.run.lacking import rest_of
from harness.run.locating import located
from harness.run.records import command_for, versions_of
from harness.run.result import Judged, Result
from harness.run.runner import CannotRunHere, LacksOptions, run_case
from harness.scripts.api import run_comparison
from harness.scripts.comparison import Comparison
from harness.workload.probing import ModelFails, traits_of
from harness.workload.traits import ModelTraits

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
        lacked: Sequence[str] = ()
        if reason := missing_library(engine, case):
            pytest.skip(reason)
        traits = _traits_or_skip(case)
        if not (reason := why_unavailable(engine, case)):
            try:
                return self._run(case)
            except LacksOptions as error:
                reason, lacked = str(error), error.options
        # Or one new option would take the pairs of all the case's others with it.
        if rest := rest_of(case, engine, traits, lacked):
            reason += self._run_what_is_left(rest, reason)
        pytest.skip(reason)

    def _run_what_is_left(self, rest: Case, reason: str) -> str:
        """Only a new failure counts. Anything else is a skip, since the option has not run."""
        __tracebackhide__ = True
        try:
            self._run(rest)
        except LacksOptions:
            return ""
        except pytest.xfail.Exception:
            return f"; {REST_IS_KNOWN}"
        except Exception as error:
            error.args = (f"{error}\n{RAN_WITHOUT} {reason}",)
            raise
        return f"; {REST_AGREES}"

    def _run(self, case: Case) -> None:
        __tracebackhide__ = True
        engine = engine_class(case.engine)
        backend = resolve_backend()
        bugs = [bug for bug in self._ledger if bug.applies(case, backend)]
        for library, version in versions_of(engine, case).items():
            self._tell("library", f"{library} {version}")
        timeout = min([settings.timeout, *(bug.timeout for bug in bugs if bug.timeout)])
        try:
            with settings.overridden(timeout=timeout):
                result = run_case(case)
        except LacksOptions:
            raise
        except CannotRunHere as error:
            pytest.skip(str(error))
        except (ProcessRaisedException, RankDied, RanksTimedOut) as error:
            known = [bug for bug in bugs if bug.explains_crash(error)]
            self._tell("summary", "crash as the ledger says" if known else "CRASH")
            self._item.add_report_section("call", "repeat", command_for(case))
            if known:
                self._expect_failure(known)
            raise
        self._conclude(case, result, bugs)

    def compare(self, case: Case, command: str, baseline: str) -> None:
        """For a case that these two commands carry out."""
        __tracebackhide__ = True
        if reason := missing_library(declarations_of(case.engine), case):
            pytest.skip(reason)
        backend = resolve_backend()
        if backend == "nccl" and len(gpu_names()) < case.world_size:
            pytest.skip(f"its script needs {case.world_size} GPUs, one a rank")
        bugs = [bug for bug in self._ledger if bug.applies(case, backend)]
        comparison = Comparison(command=command, baseline=baseline, backend=backend, name=case.id)
        try:
            result = run_comparison(comparison)
        except CannotJudge as error:
            known = [bug for bug in bugs if bug.explains_crash(error)]
            self._tell("summary", "crash as the ledger says" if known else "CRASH")
            self._item.add_report_section("call", "repeat", comparison.repeat)
            if known:
                self._expect_failure(known)
            raise
        for library, version in result.versions.items():
            self._tell("library", f"{library} {version}")
        self._conclude(case, result, bugs)

    def _conclude(self, case: Case, result: Judged, bugs: list[Bug]) -> None:
        __tracebackhide__ = True
        for stand_in in result.stand_ins:
            self._tell("stand_in", stand_in)
        self._item.add_report_section("call", "verdict", str(result))
        entered = [bug for bug in bugs if bug.is_entered_for(bug.release_in(case))]
        certain = [bug for bug in entered if bug.must_show(case, result.backend)]
        verdict, facts = result.verdict, facts_of(case, result.backend)
        shown, absent, unexplained, doubts = explain(verdict, bugs, certain, facts)
        if unexplained:
            self._tell("summary", _LABELS[Outcome.DIVERGES])
            for finding in unexplained:
                self._tell(
                    "unexplained", f"{finding.quantity} ({finding.situation}): {finding.cause}"
                )
            if isinstance(result, Result) and verdict.first_in_a_pass in unexplained:
                result = located(result)
            unmeasured = [bug for bug in self._ledger if bug not in bugs]
            fits = fitting(unmeasured, case, result.backend, verdict)
            result = dataclasses.replace(result, known=fits)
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


def _traits_or_skip(case: Case) -> ModelTraits:
    try:
        return traits_of(*case.model_key)
    except ModelFails as error:
        if not error.missing:
            raise
        pytest.skip(f"the model {case.model} needs {error.missing}: pip install {error.missing}")


def _beyond_the_ledger(result: Judged, new: Sequence[Finding], shown: Sequence[Bug]) -> str:
    """Of what is new alone, or a known bug's lines would hide it."""
    verdict = dataclasses.replace(result.verdict, findings=tuple(new))
    lines = [str(dataclasses.replace(result, verdict=verdict))]
    if alike := [bug.id for bug in shown if any(map(bug.names, new))]:
        lines.append(f"It does not fit the signature of {', '.join(alike)}.")
    return "\n".join([*lines, "For a ledger entry that excuses just this:", to_paste(new)])
