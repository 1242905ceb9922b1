"""Which tensors of a wrong gradient are wrong in their own right, and how.

Clipping spreads one tensor's fault over all the others, as it scales them by a norm that the fault
has changed. So it is undone first. Where it was seen, each rank's factor is known. Where it was
written by hand, it shows as one factor by which several tensors are off, and by nothing else.
"""

import functools
import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checkers.first_module import module_of
from harness.checkers.gradient_noise import Calibration, StepPair
from harness.events.steps import Step
from harness.judge.diagnosis import UNEXPLAINED
from harness.judge.tensors import Gap

FACTOR_ERROR = 1e-4  # of a factor that was measured, as a share of its distance from 1


def is_near(factor: float, value: float) -> bool:
    return abs(factor - value) < 0.02 * abs(value)


class TensorError(NamedTuple):
    """One parameter's gradient beside the baseline's."""

    copies: list[Gap]  # one for each replica
    mean: Gap  # of the replicas
    bound: float

    def is_off(self, factor: float = 1.0) -> bool:
        """Whether some replica's is not that multiple of the baseline's."""
        return not all(self.is_within(gap, factor) for gap in self.copies)

    def mean_is(self, factor: float) -> bool:
        return self.is_within(self.mean, factor)

    def is_within(self, gap: Gap, factor: float) -> bool:
        allowed = self.bound * factor + FACTOR_ERROR * abs(factor - 1) * math.sqrt(gap.truth)
        return gap.distance(of_truth=factor) <= allowed

    def would_show(self, factor: float) -> bool:
        return abs(factor - 1) * math.sqrt(self.mean.truth) > 2 * self.bound * max(abs(factor), 1)

    @property
    def factor(self) -> float | None:
        """If all replicas have one multiple of the baseline's, and it stands out from the noise."""
        fit = self.copies[0].fit()
        if fit.factor > 0 and UNEXPLAINED * fit.truth > self.bound and not self.is_off(fit.factor):
            return fit.factor
        return None


class GradientErrors:
    def __init__(self, pair: StepPair, calibration: Calibration, names: list[str]) -> None:
        """`names` are in the order in which their modules ran."""
        self.pair = pair
        bounds = {figure.tensor: figure.bound for figure in calibration.figures(pair)}
        self.as_stepped = {name: self._error(name, bounds[name], {}) for name in names}
        #: By name, with the clipping that was seen undone.
        self.tensors = self.as_stepped
        if scales := self._clipped_by():
            unclipped = {name: self._error(name, bounds[name], scales) for name in names}
            # Clipping may have been given only some of the tensors.
            if _count_off(unclipped) <= _count_off(self.as_stepped):
                self.tensors = unclipped
        #: What the tensors that are right have been multiplied by.
        self.common_factor = self._common_factor()
        self.wrong = [name for name, e in self.tensors.items() if e.is_off(self.common_factor)]

    def _clipped_by(self) -> dict[int, float]:
        """By rank, as a multiple of the baseline's factor. Empty if that changes nothing."""
        ours, theirs = self.pair.ours.clip_factors, self.pair.theirs.clip_factors
        if not (ours and theirs):
            return {}
        scales = {rank: factor / statistics.mean(theirs.values()) for rank, factor in ours.items()}
        return scales if any(scale != 1 for scale in scales.values()) else {}

    def _error(self, name: str, bound: float, scales: dict[int, float]) -> TensorError:
        ours, theirs = self.pair.sketches(name)
        if scales:  # they were measured on gradients that had been rounded
            bound += self.pair.ours.eps * math.sqrt(self.pair.gaps[name].truth)
        copies = copies_of(self.pair.ours, name, scales)
        if not copies:
            copies = [ours / statistics.mean(scales.values()) if scales else ours]
        gaps = [Gap.of(copy, theirs) for copy in copies]
        if len(copies) == 1:
            return TensorError(gaps, gaps[0], bound)
        return TensorError(gaps, Gap.of(sum(copies[1:], copies[0]) / len(copies), theirs), bound)

    def _common_factor(self) -> float:
        factors = {name: error.factor for name, error in self.tensors.items()}
        exact = {name: factor for name, factor in factors.items() if factor is not None}
        if not exact or any(not self.tensors[name].is_off() for name in exact):
            return 1.0

        def modules_with(factor: float) -> int:
            return len({module_of(n) for n in exact if not self.tensors[n].is_off(factor)})

        # A fault in the backward pass spares the last layers, however few they are.
        last = exact[next(reversed(exact))]
        if modules_with(last) > 1:
            return last
        distinct = {round(math.log(factor), 2): factor for factor in reversed(exact.values())}
        return max(distinct.values(), key=modules_with)


def _count_off(tensors: dict[str, TensorError]) -> int:
    return sum(error.is_off() for error in tensors.values())


def copies_of(step: Step, name: str, scales: dict[int, float]) -> list[Tensor]:
    """The sketch of each replica's whole gradient, with a rank's part divided by its scale.

    Empty if the ranks hold no gradient, or terms that are yet to be added.
    """
    if name not in step.gradients or name in step.averaged or step.is_partial(name):
        return []
    holders = list(step.gradients.replicas[name].values())
    has_equal_replicas = not step.gradients.unequal_replicas(name) and len(set(scales.values())) < 2
    copies = []
    for index in range(1 if has_equal_replicas else max(map(len, holders))):
        ranks = [replicas[index % len(replicas)] for replicas in holders]
        parts = [step.gradients.by_rank[rank][name] for rank in ranks]
        terms = (
            step.store.sketch([part]).double() / scales.get(rank, 1.0)
            for rank, part in zip(ranks, parts, strict=True)
        )
        copies.append(functools.reduce(torch.add, terms))
    return copies
