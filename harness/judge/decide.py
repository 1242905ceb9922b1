"""Turns the ranks' traces into a verdict."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.emulated import race
from harness.judge.bias import BiasTests
from harness.judge.marks import Mark, mark_of
from harness.judge.merging import merged
from harness.judge.sensitivity import would_have_caught
from harness.judge.trace import Figure, Figures, Moment, Trace
from harness.judge.verdict import Finding, Measure, Verdict, shortlist


class _Bounded(NamedTuple):
    moment: Moment
    figure: Figure  # with the noise that was pooled over the run
    errors: Mapping[int, float]  # of its slices, by rank

    @property
    def bound(self) -> float:
        return self.figure.bound

    @property
    def wrong_ranks(self) -> list[int]:
        """Those whose slice has more than its share of the bound."""
        share = self.bound / math.sqrt(len(self.errors))
        return [rank for rank, error in self.errors.items() if not error <= share < math.inf]

    @property
    def passes(self) -> bool:
        return self.figure.passes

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
    seen = {finding.label for finding in first.findings}
    further = tuple(finding for finding in verdict.findings if finding.label not in seen)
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
    everything = list(judged)
    bias = BiasTests((item.moment, item.figure) for item in judged)
    if not doubts and all(item.passes for item in everything):  # or it would only follow from them
        ranks = [trace.rank for trace in traces]
        everything += (
            _Bounded(moment, figure, dict.fromkeys(ranks, figure.error))
            for moment, figure in bias.failures()
        )
    findings = (*_findings(everything), *_race_findings(traces))
    bounds = [(item.moment, item.figure, item.bound) for item in judged]
    return Verdict(
        findings=tuple(sorted(findings, key=lambda finding: finding.step)),
        measures=_measures(everything),
        doubts=tuple(doubts),
        comparisons=len(judged),
        closest=max(shares, default=0.0),
        caught="" if findings or doubts else would_have_caught(bounds, bias),
        loose_close=all(item.passes for item in loose) if loose else None,
        baseline_holds=not baseline,
        first_module=traces[0].first_module if traces else None,
        notes=tuple(dict.fromkeys(note for trace in traces for note in trace.notes)),
    )


def _race_findings(traces: Sequence[Trace]) -> Iterator[Finding]:
    """One for each pair of places, at the first moment at which any rank saw it."""
    seen = sorted((each for trace in traces for each in trace.races), key=lambda e: e[0].step)
    moments = {found.places: moment for moment, found in reversed(seen)}
    for found in race.merged(found for _, found in seen):
        yield Finding.of_race(found, *moments[found.places])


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
    entries = list(_whole_figures(records))
    worst_share: dict[tuple[str, str], float] = defaultdict(float)
    for _, figure, _ in entries:
        if figure.size > 0 and math.isfinite(figure.noise):
            key = figure.quantity, figure.tensor
            worst_share[key] = max(worst_share[key], figure.noise / figure.size)

    def pooled(figure: Figure) -> Figure:
        noise = worst_share[figure.quantity, figure.tensor] * figure.size
        return figure if noise == figure.noise else figure._replace(noise=noise)

    return [_Bounded(moment, pooled(figure), errors) for moment, figure, errors in entries]


def _whole_figures(
    records: Iterable[tuple[int, Figures]],
) -> Iterator[tuple[Moment, Figure, dict[int, float]]]:
    groups: dict[object, tuple[Moment, dict[int, Figure]]] = {}
    for rank, record in records:
        repeats: Counter[object] = Counter()  # a moment's state may be compared more than once
        for moment, figures in record:
            for figure in figures:
                key: object = len(groups)
                if figure.replica is not None:
                    kind = moment, figure.quantity, figure.tensor, figure.replica
                    repeats[kind] += 1
                    key = kind, repeats[kind]
                groups.setdefault(key, (moment, {}))[1][rank] = figure
    for moment, parts in groups.values():
        yield moment, merged([*parts.values()]), {rank: p.error for rank, p in parts.items()}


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
        ranks=tuple(sorted({rank for item in first for rank in item.wrong_ranks})),
        error=worst.figure.error,
        bound=worst.bound,
        diagnosis=worst.figure.cause,
        marks=tuple(_marks(items)),
    )
