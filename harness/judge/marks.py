"""How a quantity was wrong at one step, in numbers that tell one bug from another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from harness.judge.trace import Figure

# What a factor between two values that must be exact is known to.
LEAST_BLUR = 1e-6


class Mark(NamedTuple):
    step: int
    tensors: tuple[str, ...]  # the wrong ones
    # The error as a share of the true norm: of the whole gradient, else of the wrong tensors.
    size: float | None = None
    factor: float | None = None  # the multiple of the truth that is nearest to the wrong tensors
    blur: float = 0.0  # how far rounding may have moved that
    is_multiple: bool = False  # but for the factor, they are right


def mark_of(step: int, wrong: Sequence[tuple[Figure, float]], right: Sequence[Figure]) -> Mark:
    """`wrong` holds each wrong tensor's figure with its bound, and `right` the others' figures."""
    tensors = tuple(figure.tensor for figure, _ in wrong)
    fits = [(figure.fit, bound) for figure, bound in wrong if figure.fit]
    if len(fits) < len(wrong):  # a yes or no has no size
        return Mark(step, tensors)
    error = math.hypot(*(figure.error for figure, _ in wrong))
    truth = math.hypot(*(fit.truth for fit, _ in fits))
    others = (other.fit.truth for other in right if other.fit and other.quantity == "gradient")
    whole = math.hypot(truth, *others)
    size = error / whole if whole and math.isfinite(error / whole) else math.inf
    if not truth or math.isinf(size):
        return Mark(step, tensors, size)
    factor = sum(fit.factor * (fit.truth / truth) ** 2 for fit, _ in fits)
    is_multiple = all(
        math.hypot(fit.rest, (fit.factor - factor) * fit.truth)
        <= max(1, abs(factor)) * bound + LEAST_BLUR * abs(factor) * fit.truth
        for fit, bound in fits
    )
    blur = abs(factor) * math.hypot(*(bound for _, bound in fits)) / truth
    blur = max(blur, LEAST_BLUR * max(1, abs(factor)))
    return Mark(step, tensors, size, factor, blur, is_multiple)
