"""The figure of a whole tensor, from those of its slices."""

import math
from collections.abc import Iterable, Sequence

from harness.judge.trace import Drift, Figure, Fit


def merged(parts: Sequence[Figure]) -> Figure:
    """They share their noise, which is the whole tensor's. The cause is that of the worst."""
    if len(parts) == 1:
        return parts[0]
    worst = max(parts, key=lambda part: (math.isnan(part.error), part.error - part.allowance))
    fits = [part.fit for part in parts if part.fit]
    bias = worst.bias
    if bias:
        drifts = (part.bias.drift for part in parts if part.bias)
        bias = bias._replace(drift=Drift(*map(sum, zip(*drifts, strict=True))))
    return worst._replace(
        bias=bias,
        error=math.hypot(*(part.error for part in parts)),
        allowance=math.hypot(*(part.allowance for part in parts)),
        fit=_merged_fit(fits) if len(fits) == len(parts) else None,
    )


def merged_by_tensor(parts: Iterable[Figure]) -> list[Figure]:
    groups: dict[tuple[str, str], list[Figure]] = {}
    for part in parts:
        groups.setdefault((part.quantity, part.tensor), []).append(part)
    return list(map(merged, groups.values()))


def _merged_fit(fits: Sequence[Fit]) -> Fit:
    truth = math.hypot(*(fit.truth for fit in fits))
    factor = sum(fit.factor * (fit.truth / truth) ** 2 for fit in fits) if truth else 0.0
    rests = (math.hypot(fit.rest, (fit.factor - factor) * fit.truth) for fit in fits)
    return Fit(truth, factor, math.hypot(*rests))
