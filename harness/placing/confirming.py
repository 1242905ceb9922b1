"""Tests a guessed placement, once the baseline has run with the weights that it gave it.

If a tensor was put in the wrong place, the baseline computes another function, and that must not
be held against the command. A tensor's place is confirmed in one of two ways.

- Its gradient is the baseline's, or a multiple of it. Elements in other places would give neither.
- The losses are the baseline's, and would not be if it were misplaced. Moving its elements about
  changes the loss by about its gradient's norm times the spread of its weights. So the losses
  vouch only for the tensors for which that is far more than they differ.
"""

import math
import statistics
from typing import NamedTuple

import torch

from harness.events.recording import Recording
from harness.events.steps import Step
from harness.judge.tensors import Gap
from harness.placing.placement import Placement

# Of a gradient's norm: what may be left beside a multiple of the baseline's.
LEAST_TOLERANCE, TOLERATED_ROUNDINGS = 1e-3, 16
# A wrong place passes by chance once in so many times, taking all steps together.
ODDS, LEAST_MARGIN = 1000, 10
ELEMENTS_READ = 2**16


class Confirmation(NamedTuple):
    unconfirmed: tuple[str, ...]
    loss_gap: float  # as a share of the loss; infinite if no losses were seen


def confirm(placement: Placement, baseline: Recording) -> Confirmation:
    pairs = [
        (ours, theirs)
        for ours, theirs in zip(placement.command.steps, baseline.steps, strict=False)
        if not ours.skipping_ranks and not theirs.skipping_ranks
    ]
    tolerance = max(LEAST_TOLERANCE, TOLERATED_ROUNDINGS * max(placement.command.eps, baseline.eps))
    gaps = [_loss_gap(*pair) for pair in pairs]
    loss_gap = math.hypot(*gaps) if gaps else math.inf
    margin = max(LEAST_MARGIN, ODDS ** (1 / max(len(pairs), 1)))

    def is_confirmed(name: str) -> bool:
        gradients = (theirs.gradient(name) for _, theirs in pairs)
        has_a_gradient = any(gradient and gradient.norm for gradient in gradients)
        if name not in placement.command.trained or not has_a_gradient:
            # It is frozen, or an expert that got no token. Only the losses can vouch for it.
            return loss_gap < tolerance / ODDS * len(pairs)
        if _has_a_multiple_of_the_gradient(name, pairs, tolerance):
            return True
        return math.hypot(*(_sensitivity(name, *pair) for pair in pairs)) > margin * loss_gap

    unconfirmed = tuple(
        name
        for name, pieces in placement.pieces.items()
        if pieces and name in placement.guessed and not is_confirmed(name)
    )
    return Confirmation(unconfirmed, loss_gap)


def _has_a_multiple_of_the_gradient(
    name: str, pairs: list[tuple[Step, Step]], tolerance: float
) -> bool:
    """In some step."""
    gradients = [(ours.gradient(name), theirs.gradient(name)) for ours, theirs in pairs]
    for gradient, true in gradients:
        if gradient and true and true.norm:
            fit = Gap.of(gradient.sketch, true.sketch).fit()
            if fit.rest < tolerance * abs(fit.factor) * fit.truth:
                return True
    return False


def _loss(step: Step) -> float:
    """The sum over the micro-batches, and the mean over the ranks that have any."""
    return statistics.fmean(map(sum, step.losses.values())) if step.losses else math.nan


def _loss_gap(ours: Step, theirs: Step) -> float:
    """As a share of the loss. Either may be divided by its ranks or micro-batches, or not."""
    ratio = abs(_loss(ours) / (_loss(theirs) or math.nan))
    if not 0 < ratio < math.inf:
        return math.inf
    counts = math.prod(len(s.ranks) * max(map(len, s.losses.values())) for s in (ours, theirs))
    divisors = [number for number in range(1, math.isqrt(counts) + 1) if counts % number == 0]
    divisors += [counts // number for number in divisors]
    gap = min(abs(ratio * below / above - 1) for above in divisors for below in divisors)
    return max(gap, torch.finfo(torch.float32).eps)


def _sensitivity(name: str, ours: Step, theirs: Step) -> float:
    """By what share of itself the loss would change if the tensor's elements were shuffled."""
    gradient, loss = theirs.gradient(name), abs(_loss(theirs))
    if gradient is None or name not in ours.before or not loss > 0:
        return 0.0
    weights = ours.before.store.values(ours.before.parts(name)[0])[:ELEMENTS_READ]
    return (gradient.norm or 0.0) * float(weights.float().std(correction=0)) / loss
