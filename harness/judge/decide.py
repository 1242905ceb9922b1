"""Turns the ranks' traces into a verdict."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from harness.judge.marks import Mark, mark_of
from harness.judge.trace import Figure, Figures, Moment, Trace
from harness.judge.verdict import Finding, Measure, Verdict, shortlist

NOISE_MARGIN = 4.0


class _Bounded(NamedTuple):
    rank: int
    moment: Moment
    figure: Figure
    bound: float

    @property
    def passes(self) -> bool:
        return self.figure.error <= self.bound < math.inf  # false for NaN on either side

    @property
    def excess(self) -> tuple[float, float]:
        error = math.inf if math.isnan(self.figure.error) else self.figure.error
        return (error / self.bound if self.bound > 0 else math.inf, error)


def decide(traces: Sequence[Trace]) -> Verdict:
    verdict = _decide_one_run(traces)
    earlier = [trace.earlier for trace in traces if trace.earlier]
    if not earlier:
        return verdict
    first = decide(earlier)
    seen = {finding.headline for finding in first.findings}
    further = tuple(finding for finding in verdict.findings if finding.headline not in seen)
    note = "a second run went on as it should"
    return first.followed_by(dataclasses.replace(verdict, findings=further, notes=(note,)))


def _decide_one_run(traces: Sequence[Trace]) -> Verdict:
    judged = _with_bounds((trace.rank, trace.figures) for trace in traces)
    premises = _with_bounds((trace.rank, trace.premises) for trace in traces)
    baseline = _findings(_with_bounds((trace.rank, trace.baseline) for trace in traces))
    loose = _with_bounds((trace.rank, trace.loose) for trace in traces)

    doubts = [
        f"{finding.cause}: {_where(finding)}" for finding in (*baseline, *_findings(premises))
    ]
    doubts += dict.fromkeys(doubt for trace in traces for doubt in trace.doubts)
    required = set().union(*(trace.required for trace in traces))
    compared = {(item.figure.quantity, item.figure.tensor) for item in judged}
    if not required:
        doubts.append("the run did not say what had to be compared")
    if missing := sorted(required - compared):
        names = tuple(" of ".join(filter(None, pair)) for pair in missing)
        doubts.append(f"never compared: {shortlist(names)}")

    shares = (item.figure.error / item.bound for item in judged if item.passes and item.bound > 0)
    everything = [*judged, *_disagreements(traces)]
    return Verdict(
        findings=_findings(everything),
        measures=_measures(everything),
        doubts=tuple(doubts),
        comparisons=len(judged),
        closest=max(shares, default=0.0),
        loose_close=all(item.passes for item in loose) if loose else None,
        baseline_holds=not baseline,
        notes=tuple(dict.fromkeys(note for trace in traces for note in trace.notes)),
    )


def _measures(items: Iterable[_Bounded]) -> tuple[Measure, ...]:
    worst: dict[tuple[str, str, int], _Bounded] = {}
    for item in items:
        if item.bound > 0 or not item.passes:
            key = item.figure.quantity, item.figure.tensor, item.moment.step
            if key not in worst or item.excess > worst[key].excess:
                worst[key] = item
    return tuple(Measure(*key, item.figure.error, item.bound) for key, item in worst.items())


def _where(finding: Finding) -> str:
    tensors = f" in {shortlist(finding.tensors)}" if any(finding.tensors) else ""
    return f"{finding.headline}{tensors}, {finding.error:.3g} against {finding.bound:.3g}"


def _with_bounds(records: Iterable[tuple[int, Figures]]) -> list[_Bounded]:
    """A tensor's noise is the baseline's worst over the run: one lucky step sets no bound."""
    entries = [
        (rank, moment, figure)
        for rank, record in records
        for moment, figures in record
        for figure in figures
    ]
    worst_share: dict[tuple[str, str], float] = defaultdict(float)
    for _, _, figure in entries:
        if figure.size > 0 and math.isfinite(figure.noise):
            key = figure.quantity, figure.tensor
            worst_share[key] = max(worst_share[key], figure.noise / figure.size)

    def bound(figure: Figure) -> float:
        noise = worst_share[figure.quantity, figure.tensor] * figure.size
        return figure.allowance + NOISE_MARGIN * noise

    return [_Bounded(rank, moment, figure, bound(figure)) for rank, moment, figure in entries]


def _disagreements(traces: Sequence[Trace]) -> Iterator[_Bounded]:
    for trace in traces[1:]:
        for (moment, ours), (_, theirs) in zip(traces[0].checksums, trace.checksums, strict=True):
            for quantity, tensor in sorted(ours.keys() | theirs.keys()):
                if ours.get((quantity, tensor)) != theirs.get((quantity, tensor)):
                    cause = f"{quantity} not the same as on rank {traces[0].rank}"
                    figure = Figure("replicas", tensor, 1.0, cause=cause)
                    yield _Bounded(trace.rank, moment, figure, 0.0)


def _findings(items: Sequence[_Bounded]) -> tuple[Finding, ...]:
    by_kind: dict[tuple[str, str], list[_Bounded]] = defaultdict(list)
    for item in items:
        by_kind[item.figure.quantity, item.moment.situation].append(item)
    failed = dict.fromkeys(
        (item.figure.quantity, item.moment.situation) for item in items if not item.passes
    )
    findings = (_finding_in(by_kind[kind]) for kind in failed)
    return tuple(sorted(findings, key=lambda finding: finding.step))


def _marks(items: list[_Bounded]) -> Iterator[Mark]:
    for step in sorted({item.moment.step for item in items if not item.passes}):
        own = (item for item in items if item.moment.step == step)
        ranked = sorted(own, key=lambda item: (not item.passes, item.excess))
        worst = {item.figure.tensor: item for item in ranked}.values()
        wrong = [(item.figure, item.bound) for item in worst if not item.passes]
        yield mark_of(step, wrong, [item.figure for item in worst if item.passes])


def _finding_in(items: list[_Bounded]) -> Finding:
    failures = [item for item in items if not item.passes]
    step = min(item.moment.step for item in failures)
    first = [item for item in failures if item.moment.step == step]
    first.sort(key=lambda item: item.excess, reverse=True)
    worst = first[0]
    return Finding(
        step=step,
        situation=worst.moment.situation,
        quantity=worst.figure.quantity,
        tensors=tuple(dict.fromkeys(item.figure.tensor for item in first)),
        ranks=tuple(sorted({item.rank for item in first})),
        error=worst.figure.error,
        bound=worst.bound,
        cause=worst.figure.cause,
        marks=tuple(_marks(items)),
    )
