"""Names what is wrong with a gradient, where the numbers show it. It decides nothing."""

import functools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.judge.tensors import Tensors, distance, norm

# An explanation must leave less than this share of the error unexplained.
UNEXPLAINED = 1 / 4
SAMPLED_ELEMENTS = 32
ELEMENTS_LISTED = 8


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


def gradient_cause(evidence: Evidence) -> str:
    if not evidence.flat(evidence.used).isfinite().all():
        return "a non-finite value reached the optimizer"
    explanations = (_confined, _another_gradient, _uneven_shares, _coarse_rounding)
    return next((cause for explain in explanations for cause in explain(evidence)), "")


def _confined(evidence: Evidence) -> Iterator[str]:
    """A tensor that is right but for a few elements, or for one stretch of them."""
    for name, used in evidence.used.items():
        expected, bound = (
            evidence.clip_factor * evidence.truth[name].flatten(),
            evidence.bounds[name],
        )
        squares = (used.flatten() - expected).square()
        ascending, order = squares.sort()
        wrong = order[ascending.cumsum(0) > bound**2].sort().values.tolist()
        if not wrong:
            continue
        few = len(wrong) <= min(ELEMENTS_LISTED, len(squares) // 2)
        suspects = wrong if few else slice(wrong[0], wrong[-1] + 1)
        # Had the others been as wrong for their size, it would have shown.
        others = expected.clone()
        others[suspects] = 0
        share_wrong = math.sqrt(squares.sum()) / max(norm(expected[suspects]), bound)
        if min(share_wrong, 1.0) * norm(others) * UNEXPLAINED**2 > bound:
            places = ", ".join(map(str, wrong)) if few else f"{wrong[0]} to {wrong[-1]}"
            yield f"a shard boundary: of {len(squares)} elements of {name}, wrong only at {places}"


def _another_gradient(evidence: Evidence) -> Iterator[str]:
    actual, unclipped = evidence.flat(evidence.used), evidence.flat(evidence.truth)
    expected = evidence.clip_factor * unclipped
    ratio = (actual.dot(expected) / expected.dot(expected)).item()
    is_zero = norm(actual) <= math.hypot(*(evidence.bounds[name] for name in evidence.used))
    candidates = {"no gradient reached the optimizer": 0 * expected} if is_zero else {}
    if evidence.clip_factor < 1:
        candidates[f"{1 / evidence.clip_factor:.2f}x the truth: not clipped"] = unclipped
    candidates[constant_factor(ratio)] = ratio * expected
    if evidence.previous_truth:
        previous = evidence.flat(evidence.previous_truth)
        candidates["the last step's gradient: stale"] = previous
        candidates["the last step's gradient was not cleared"] = expected + previous
    if evidence.decay:
        candidates["weight decay was lost"] = expected - evidence.flat(evidence.decay)
    limit = UNEXPLAINED * distance(actual, expected)
    return (cause for cause, value in candidates.items() if distance(actual, value) < limit)


def constant_factor(ratio: float) -> str:
    def is_whole(number: float) -> bool:
        return 1.5 < number < math.inf and abs(number / round(number) - 1) < 0.02

    if is_whole(ratio):
        return f"{ratio:.2f}x the truth: summed, not averaged"
    if ratio > 0 and is_whole(1 / ratio):
        return f"1/{round(1 / ratio)} of the truth: divided once too often"
    decimals = round(-math.log10(abs(ratio - 1))) if 0 < abs(ratio - 1) < 0.01 else 2
    return f"{ratio:.{decimals}f}x the truth: a constant factor"


def _uneven_shares(evidence: Evidence) -> Iterator[str]:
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
        yield f"no gradient from data-parallel rank {_numbers(ranks, first=0)}"
    elif (micro_batches := missing.all(0)).any():
        yield f"no gradient from micro-batch {_numbers(micro_batches, first=1)}"
    elif missing.sum() == 1:
        rank, micro_batch = missing.nonzero()[0].tolist()
        yield f"no gradient from micro-batch {micro_batch + 1} of data-parallel rank {rank}"
    for dimension, others in enumerate(("micro-batches", "data-parallel ranks")):
        means = weights.mean(dimension, keepdim=True)
        if means.numel() > 1 and (weights - means).abs().max() < tolerance:
            yield f"the {others} count {_listed(means.flatten().tolist())} times, not once each"


def _numbers(flags: Tensor, first: int) -> str:
    return _listed((flags.nonzero()[:, 0] + first).tolist())


def _listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.3g}" for number in numbers)


def _coarse_rounding(evidence: Evidence) -> Iterator[str]:
    """An error with no pattern, in most tensors, as large as a coarser dtype would make."""
    if 2 * len(evidence.used) < len(evidence.magnitudes):
        return
    expected = evidence.clip_factor * evidence.flat(evidence.truth)
    size = evidence.clip_factor * math.hypot(*(evidence.magnitudes[n] for n in evidence.used))
    error = distance(evidence.flat(evidence.used), expected)
    for dtype in (torch.float16, torch.bfloat16):
        eps = torch.finfo(dtype).eps
        if evidence.eps < eps and eps / 32 * size < error < 2 * eps * size:
            yield f"an error of {error / size:.1e} throughout: lower precision than was asked for"
