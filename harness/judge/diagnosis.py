"""Names what is wrong with a gradient, where the numbers show it. It decides nothing."""

import functools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.causes import Cause
from harness.causes.gradients import (
    constant_factor,
    divided_too_often,
    gradient_not_cleared,
    lower_precision,
    micro_batches_left_out,
    micro_batches_weighted_unequally,
    no_gradient,
    non_finite_gradient,
    not_clipped,
    one_micro_batch_left_out,
    ranks_left_out,
    ranks_weighted_unequally,
    shard_boundary,
    stale_gradient,
    summed_not_averaged,
)
from harness.causes.updates import weight_decay_lost
from harness.judge.tensors import Tensors, distance, norm

# An explanation must leave less than this share of the error unexplained.
UNEXPLAINED = 1 / 4
SAMPLED_ELEMENTS = 32
ELEMENTS_LISTED = 8
NEARLY_ALL = 0.9


@functools.cache
def sampled_positions(elements: int) -> Tensor:
    """Where a flattened tensor is sampled, so that keeping each micro-batch's share is cheap."""
    count = min(elements, SAMPLED_ELEMENTS)
    # Drawn, because an even stride could fall on one column of a matrix.
    return torch.tensor(random.Random(0).sample(range(elements), count), dtype=torch.int64)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One step's gradients, by tensor."""

    used: Tensors  # what the engine used, of the tensors that exceed their bound
    bounds: Mapping[str, float]
    truth: Tensors  # before clipping
    clip_factor: float
    previous_truth: Tensors
    decay: Tensors  # what coupled weight decay adds, where the gradient was recovered
    # At `sampled_positions`, the terms of the truth: (data-parallel ranks, micro-batches, samples).
    shares: Tensors
    magnitudes: Mapping[str, float]  # of all tensors
    eps: float

    def flat(self, tensors: Tensors) -> Tensor:
        return torch.cat([tensors[name].flatten() for name in self.used]).double()


def gradient_cause(evidence: Evidence) -> Cause | None:
    if not evidence.flat(evidence.used).isfinite().all():
        return non_finite_gradient()
    explanations = (_confined, _another_gradient, _uneven_shares, _coarse_rounding)
    return next((cause for explain in explanations for cause in explain(evidence)), None)


def _confined(evidence: Evidence) -> Iterator[Cause]:
    """A tensor that is right but for a few elements, or for one stretch of them."""
    for name, used in evidence.used.items():
        expected, bound = (
            evidence.clip_factor * evidence.truth[name].flatten(),
            evidence.bounds[name],
        )
        squares = (used.flatten() - expected).square()
        ascending, order = squares.sort()
        wrong = order[ascending.cumsum(0) > bound**2].sort().values.tolist()
        # In a tensor that is wrong all over, an element at either end may be right by chance.
        if not wrong or len(wrong) > max(ELEMENTS_LISTED, NEARLY_ALL * len(squares)):
            continue
        few = len(wrong) <= min(ELEMENTS_LISTED, len(squares) // 2)
        suspects = wrong if few else slice(wrong[0], wrong[-1] + 1)
        # Had the others been as wrong for their size, it would have shown.
        others = expected.clone()
        others[suspects] = 0
        share_wrong = math.sqrt(squares.sum()) / max(norm(expected[suspects]), bound)
        if min(share_wrong, 1.0) * norm(others) * UNEXPLAINED**2 > bound:
            if few:
                yield shard_boundary(name, len(squares), positions=tuple(wrong))
            else:
                yield shard_boundary(name, len(squares), first=wrong[0], last=wrong[-1])


def _another_gradient(evidence: Evidence) -> Iterator[Cause]:
    actual, unclipped = evidence.flat(evidence.used), evidence.flat(evidence.truth)
    expected = evidence.clip_factor * unclipped
    ratio = (actual.dot(expected) / expected.dot(expected)).item()
    is_zero = norm(actual) <= math.hypot(*(evidence.bounds[name] for name in evidence.used))
    candidates = {no_gradient(): 0 * expected} if is_zero else {}
    if evidence.clip_factor < 1:
        candidates[not_clipped(1 / evidence.clip_factor)] = unclipped
    candidates[factor_cause(ratio)] = ratio * expected
    if evidence.previous_truth:
        previous = evidence.flat(evidence.previous_truth)
        candidates[stale_gradient()] = previous
        candidates[gradient_not_cleared()] = expected + previous
    if evidence.decay:
        candidates[weight_decay_lost()] = expected - evidence.flat(evidence.decay)
    limit = UNEXPLAINED * distance(actual, expected)
    return (cause for cause, value in candidates.items() if distance(actual, value) < limit)


def factor_cause(ratio: float) -> Cause:
    """Explains a value that is `ratio` times the true one."""

    def is_whole(number: float) -> bool:
        return 1.5 < number < math.inf and abs(number / round(number) - 1) < 0.02

    if is_whole(ratio):
        return summed_not_averaged(ratio)
    if ratio > 0 and is_whole(1 / ratio):
        return divided_too_often(round(1 / ratio))
    # The further digits of a factor near zero are noise, which two runs would not share.
    return constant_factor(round(ratio, 2) if abs(ratio) < 0.1 else ratio)


def _uneven_shares(evidence: Evidence) -> Iterator[Cause]:
    """Fits the weight that each micro-batch of each rank had in the engine's gradient."""
    if not evidence.shares:
        return
    shares = torch.cat([evidence.shares[name] for name in evidence.used], dim=2)
    actual = torch.cat([g.flatten()[sampled_positions(g.numel())] for g in evidence.used.values()])
    terms = evidence.clip_factor * shares.flatten(0, 1).T
    # With too few numbers, or with terms that are alike or zero, any weights would fit.
    if actual.count_nonzero() < 3 * terms.shape[1]:
        return
    if torch.linalg.matrix_rank(terms) < terms.shape[1]:
        return
    fitted = torch.linalg.lstsq(terms, actual[:, None]).solution[:, 0]
    if not distance(terms @ fitted, actual) < UNEXPLAINED * distance(terms.sum(1), actual):
        return
    weights = fitted.view(shares.shape[:2])
    tolerance = weights.abs().max() / 8
    missing = weights.abs() < tolerance
    if (ranks := missing.all(1)).any():
        yield ranks_left_out(_numbers(ranks, first=0))
    elif (micro_batches := missing.all(0)).any():
        yield micro_batches_left_out(_numbers(micro_batches, first=1))
    elif missing.sum() == 1:
        rank, micro_batch = missing.nonzero()[0].tolist()
        yield one_micro_batch_left_out(micro_batch=micro_batch + 1, rank=rank)
    for dimension, unequal in (
        (0, micro_batches_weighted_unequally),
        (1, ranks_weighted_unequally),
    ):
        means = weights.mean(dimension, keepdim=True)
        if means.numel() > 1 and (weights - means).abs().max() < tolerance:
            yield unequal(tuple(means.flatten().tolist()))


def _numbers(flags: Tensor, first: int) -> tuple[int, ...]:
    return tuple((flags.nonzero()[:, 0] + first).tolist())


def _coarse_rounding(evidence: Evidence) -> Iterator[Cause]:
    """An error with no pattern, in most tensors, as large as a coarser dtype would make."""
    if 2 * len(evidence.used) < len(evidence.magnitudes):
        return
    expected = evidence.clip_factor * evidence.flat(evidence.truth)
    size = evidence.clip_factor * math.hypot(*(evidence.magnitudes[n] for n in evidence.used))
    error = distance(evidence.flat(evidence.used), expected)
    for dtype in (torch.float16, torch.bfloat16):
        eps = torch.finfo(dtype).eps
        if evidence.eps < eps and eps / 32 * size < error < 2 * eps * size:
            yield lower_precision(error / size)
