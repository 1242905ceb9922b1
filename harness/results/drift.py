"""How far two runs of one case are apart, where both are within their bounds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from harness.judge.verdict import Measure
from harness.results.record import Record

# Other rounding moves single errors by more than this, but not their mean over a model.
GROWTH, LEAST_GROWTH = 1.5, 0.01
FEWEST_MEASURES = 6


class Drift(NamedTuple):
    """The root mean square of one quantity's errors, as a share of the earlier run's bounds."""

    quantity: str
    before: float
    after: float

    def __str__(self) -> str:
        return (
            f"{self.quantity} errors grew from {self.before:.3f} to {self.after:.3f} of the bound"
        )


def drift_of(before: Record, after: Record) -> Drift | None:
    """The quantity whose errors grew the most, if by more than other rounding explains."""
    shares = defaultdict(list)
    for old, new in _pairs(before, after):
        shares[old.quantity].append((old.error / old.bound, new.error / old.bound))
    drifts = [
        Drift(quantity, *map(_root_mean_square, zip(*pairs, strict=True)))
        for quantity, pairs in shares.items()
        if len(pairs) >= FEWEST_MEASURES
    ]
    grown = [d for d in drifts if d.after > max(GROWTH * d.before, d.before + LEAST_GROWTH)]
    return max(grown, key=lambda drift: drift.after - drift.before, default=None)


def distance(before: Record, after: Record) -> float:
    """As a share of the bounds. It is zero if the two computed the same bits."""
    moves = tuple((new.error - old.error) / old.bound for old, new in _pairs(before, after))
    return _root_mean_square(moves) if moves else math.nan


def _pairs(before: Record, after: Record) -> Iterator[tuple[Measure, Measure]]:
    later = {measure[:3]: measure for measure in after.measures}
    for old in {measure[:3]: measure for measure in before.measures}.values():
        if old[:3] in later and 0 < old.bound < math.inf:
            yield old, later[old[:3]]


def _root_mean_square(values: tuple[float, ...]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
