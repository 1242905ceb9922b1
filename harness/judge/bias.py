"""Finds an error that is small beside rounding, but points the same way step after step.

Rounding in 16 bits moves a gradient by several per cent, so a bound on the size of the error lets
a lost fifth through. But rounding has no direction. Two projections of the error are followed over
the steps: on the true gradient, which gives a common factor, and on a vector of ones, which gives
a common offset. Their means must be near zero, or near those of a computation that is known to be
right, within a few standard errors.

The factor is tested for each tensor, and for the median over all tensors, which is much steadier.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from harness.causes import Cause
from harness.causes.gradients import biased_by_a_factor, biased_by_an_offset
from harness.judge.trace import Drift, Figure, Fit, Moment

FEWEST_STEPS = 3
# Standard errors. A tensor needs more, as there are many of them, and a small one is noisy.
MODEL_ERRORS, TENSOR_ERRORS = 5, 8
# Long sums do round one way, as small terms vanish beside the total. That is allowed this many
# roundings in one tensor, and this share in any dtype.
TENSOR_ROUNDINGS = 4
LEAST_SHARE = 1e-3


class _Sample(NamedTuple):
    """Of one step. All are shares of the true gradient's norm."""

    value: float
    rounded: float  # the same for the computation that is right
    allowed: float


class BiasTest(NamedTuple):
    mean: float
    excess: float  # how far the mean lies outside what is right
    bound: float

    @property
    def fails(self) -> bool:
        return self.excess > self.bound


class BiasTests:
    def __init__(self, figures: Iterable[tuple[Moment, Figure]]) -> None:
        """`figures` are of whole tensors, in the order of their steps."""
        self._by_tensor: dict[str, list[tuple[Moment, Figure]]] = defaultdict(list)
        by_moment: dict[Moment, list[_Sample]] = defaultdict(list)
        for moment, figure in figures:
            if figure.bias and 0 < figure.bias.drift.truth < math.inf:
                self._by_tensor[figure.tensor].append((moment, figure))
                by_moment[moment].append(_sample(figure, along_ones=False))
        medians = [
            _Sample(*map(statistics.median, zip(*samples, strict=True)))
            for samples in by_moment.values()
        ]
        self.model = _test(medians, MODEL_ERRORS, trust_in_pairs=2)
        self.factors = self._of_each_tensor(along_ones=False)
        self._offsets = self._of_each_tensor(along_ones=True)

    def _of_each_tensor(self, along_ones: bool) -> dict[str, BiasTest]:
        tests = {}
        for name, figures in self._by_tensor.items():
            samples = [_tensor_sample(figure, along_ones) for _, figure in figures]
            if test := _test(samples, TENSOR_ERRORS, trust_in_pairs=1):
                tests[name] = test
        return tests

    def failures(self) -> Iterator[tuple[Moment, Figure]]:
        """Each at its tensor's first step, with the bound as its allowance."""
        factors = {name: test for name, test in self.factors.items() if test.fails}
        if not factors and self.model and self.model.fails:
            model = self.model
            is_off = (n for n, test in self.factors.items() if test.mean / model.mean > 0.5)
            factors = dict.fromkeys(list(is_off) or self._by_tensor, model)
        for name, test in factors.items():
            cause = biased_by_a_factor(1 + test.mean, steps=len(self._by_tensor[name]))
            yield self._failure(name, test, cause, factor=1 + test.mean)
        for name, test in self._offsets.items():
            if test.fails and not factors:
                steps = len(self._by_tensor[name])
                cause = biased_by_an_offset(is_above=test.mean > 0, steps=steps)
                yield self._failure(name, test, cause, factor=1.0)

    def _failure(
        self, name: str, test: BiasTest, cause: Cause, factor: float
    ) -> tuple[Moment, Figure]:
        moment, first = self._by_tensor[name][0]
        assert first.bias is not None
        size = math.sqrt(first.bias.drift.truth)
        error = test.excess * size
        return moment, Figure(
            quantity=first.quantity,
            tensor=name,
            error=error,
            allowance=test.bound * size,
            cause=cause,
            fit=Fit(size, factor, error if factor == 1 else 0.0),
        )


def _share(drift: Drift | None, along_ones: bool) -> float:
    if drift is None or not 0 < drift.truth < math.inf:
        return 0.0
    if along_ones:
        return drift.along_ones / math.sqrt(drift.truth)
    return drift.along_truth / drift.truth


def _sample(figure: Figure, along_ones: bool) -> _Sample:
    assert figure.bias is not None
    drift, rounding, allowed, _ = figure.bias
    return _Sample(
        _share(drift, along_ones), _share(rounding, along_ones), max(allowed, LEAST_SHARE)
    )


def _tensor_sample(figure: Figure, along_ones: bool) -> _Sample:
    """Underflow and cancellation shrink a gradient too, but they leave it pointing elsewhere."""
    assert figure.bias is not None
    sample = _sample(figure, along_ones)
    error = figure.error / math.sqrt(figure.bias.drift.truth)
    unexplained = math.sqrt(max(error**2 - sample.value**2, 0.0))
    allowed = sample.allowed + TENSOR_ROUNDINGS * figure.bias.eps + unexplained / 2
    return sample._replace(allowed=allowed)


def _test(samples: Sequence[_Sample], errors: float, trust_in_pairs: float) -> BiasTest | None:
    """Where the two round alike, their difference scatters far less than either does.

    A few steps may show that by chance, so it counts for at most a factor of `trust_in_pairs`.
    """
    count = len(samples)
    if count < FEWEST_STEPS or not all(map(math.isfinite, map(sum, samples))):
        return None
    mean, rounded, allowed = (sum(column) / count for column in zip(*samples, strict=True))
    gaps = [sample.value - sample.rounded - (mean - rounded) for sample in samples]
    scatter = max(
        math.hypot(*gaps) / math.sqrt(count - 1),
        math.hypot(*(sample.rounded for sample in samples)) / math.sqrt(count) / trust_in_pairs,
    )
    excess = max(mean - max(rounded, 0.0), min(rounded, 0.0) - mean, 0.0)
    return BiasTest(mean, excess, allowed + errors * scatter / math.sqrt(count))
