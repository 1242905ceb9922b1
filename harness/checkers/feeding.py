"""Feeds events to checkers, and makes a verdict of their results."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from harness.causes.scripts import replica_has_other_gradient
from harness.checkers.base import (
    Checker,
    Compared,
    Context,
    Doubt,
    Located,
    Note,
    NotJudged,
    Required,
    Result,
)
from harness.emulated.race import Race
from harness.judge.decide import decide
from harness.judge.trace import Moment, Trace
from harness.judge.verdict import CannotJudge, Finding, Verdict
from harness.unexpected import described

# Within a step, a fault in one of these may bring about those after it. Any other comes last.
CAUSAL_ORDER = [
    "weights",
    "optimizer state",
    "replicas",
    "initial weights",
    "samples",
    "working weights",
    "gradient",
    "gradient norm",
    "learning rate",
    "hyperparameters",
    "update",
]


def can_run(kind: type[Checker], context: Context) -> bool:
    return all(context.offers(need) for need in kind.needs)


def run_checkers(
    kinds: Iterable[type[Checker]], events: Iterable[object], context: Context
) -> list[Result]:
    """Of those that get what they need, and at least one event. The results are in their order."""
    feeders = [_Feeder(kind, context) for kind in kinds if can_run(kind, context)]
    for event in events:
        for feeder in feeders:
            feeder.feed(event)
    for feeder in feeders:
        feeder.finish()
    return [result for feeder in feeders for result in feeder.results]


class _Feeder:
    """Keeps one checker's failure from the others, and its results so far."""

    def __init__(self, kind: type[Checker], context: Context) -> None:
        self._kind, self._context = kind, context
        self._checker: Checker | None = None
        self._has_failed = False
        self.results: list[Result] = []

    def feed(self, event: object) -> None:
        if isinstance(event, self._kind.events):
            self._collect(lambda checker: checker.feed(event))

    def finish(self) -> None:
        if self._checker is not None:
            self._collect(lambda checker: checker.finish())

    def _collect(self, call: Callable[[Checker], Iterable[Result]]) -> None:
        if self._has_failed:
            return
        try:
            if self._checker is None:
                self._checker = self._kind(self._context)
            for result in call(self._checker):
                self.results.append(result)
        except Exception as error:
            self._has_failed = True
            if isinstance(error, CannotJudge):
                self.results.append(Doubt(str(error)))
            else:
                subject = self._kind.subject
                self.results.append(Doubt(f"shardcheck failed on {subject}: {described(error)}"))


def add_to_traces(results: Iterable[Result], traces: list[Trace]) -> None:
    """`traces` has one for each rank, in order. It grows if a later launch has more ranks."""
    for result in results:
        if isinstance(result, Compared):
            blamed = () if result.figure.passes else result.ranks
            for rank in blamed or [0]:
                traces += map(Trace, range(len(traces), rank + 1))
                traces[rank].figures.append((result.moment, [result.figure]))
        elif isinstance(result, Required):
            traces[0].required.update((result.quantity, name) for name in result.names)
        elif isinstance(result, Doubt):
            traces[0].doubts.append(result.text)
        elif isinstance(result, Note):
            traces[0].notes.append(result.text)


def verdict_of(
    results: Sequence[Result], ranks: int = 1, races: Iterable[tuple[Moment, Race]] = ()
) -> Verdict:
    """For a driver that has nothing else to judge. A bias is laid to all `ranks`."""
    traces = [Trace(rank) for rank in range(ranks)]
    traces[0].races += races
    add_to_traces(results, traces)
    verdict = decide(traces)
    verdict = dataclasses.replace(
        verdict,
        findings=tuple(sorted(verdict.findings, key=_causes_first)),
        # A checker's doubts say why, where the judge could only say "never compared".
        doubts=tuple(dict.fromkeys(traces[0].doubts)) or verdict.doubts,
        unjudged=unjudged_in(results),
    )
    return _located(verdict, [result for result in results if isinstance(result, Located)])


def _located(verdict: Verdict, locations: Sequence[Located]) -> Verdict:
    if not verdict.findings:
        return verdict
    first, *others = verdict.findings
    located = {location.step: location for location in locations}.get(first.step)
    if located is None:
        return verdict
    if first.diagnosis and first.diagnosis.is_a(replica_has_other_gradient):
        first = dataclasses.replace(first, diagnosis=located.cause or first.diagnosis)
    elif first.quantity not in ("gradient", "gradient norm"):
        return verdict
    return dataclasses.replace(
        verdict, findings=(first, *others), first_module=located.first_module
    )


def _causes_first(finding: Finding) -> tuple[int, int]:
    if finding.quantity in CAUSAL_ORDER:
        return finding.step, CAUSAL_ORDER.index(finding.quantity)
    return finding.step, len(CAUSAL_ORDER)


def unjudged_in(results: Iterable[Result]) -> tuple[str, ...]:
    steps_of: dict[tuple[str, str], set[int]] = {}
    for result in results:
        if isinstance(result, NotJudged):
            steps = steps_of.setdefault((result.what, result.why), set())
            if result.step is not None:
                steps.add(result.step)
    lines = []
    for (what, why), steps in steps_of.items():
        if steps:
            what += " at steps " if len(steps) > 1 else " at step "
            what += ", ".join(map(str, sorted(steps)))
        lines.append(f"{what}, {why}" if why else what)
    return tuple(lines)
