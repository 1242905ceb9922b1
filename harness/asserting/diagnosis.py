"""Names what is wrong with a tensor, where its numbers show it. It decides nothing."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from harness.asserting.comparison import TensorComparison
from harness.causes import Cause
from harness.causes.gradients import constant_factor, lower_precision
from harness.causes.values import (
    all_zero,
    constant_offset,
    not_reduced,
    off_by_an_adam_step,
    one_wrong_shard,
    other_non_finite_values,
    other_number,
    values_in_another_order,
)
from harness.judge.diagnosis import UNEXPLAINED, factor_cause
from harness.judge.tensors import distance, fit, norm
from harness.judge.trace import NOISE_MARGIN

# With fewer elements, any pattern may come by chance.
ENOUGH_ELEMENTS = 16


def likely_cause(wrong: TensorComparison, ranks: int, precision: torch.dtype) -> Cause | None:
    if not wrong.errors.isfinite().all():
        return other_non_finite_values()
    actual, truth = (each.nan_to_num(0, 0, 0) for each in (wrong.actual, wrong.truth))
    finite = TensorComparison(actual, truth, wrong.tolerance)
    explanations = (*_as_a_whole(finite), *_confined(finite, ranks))
    if actual.numel() >= ENOUGH_ELEMENTS:
        explanations += (*_by_its_spread(finite, ranks, precision),)
    return next(iter(explanations), None)


def _as_a_whole(wrong: TensorComparison) -> Iterator[Cause]:
    actual, truth = wrong.actual, wrong.truth
    limit = UNEXPLAINED * norm(wrong.errors)
    if not actual.any():
        yield all_zero()
    if truth.any() and (fitted := fit(actual, truth)).rest < limit:
        cause = factor_cause(fitted.factor)
        # One number is always a multiple of another, so that alone explains nothing.
        is_trivial = actual.numel() == 1 and cause.is_a(constant_factor)
        yield other_number(**dict(cause.details)) if is_trivial else cause
    if actual.numel() > 1 and distance(actual - (offset := (actual - truth).mean()), truth) < limit:
        yield constant_offset(offset.item())
    ours, theirs = (each.flatten().sort().values for each in (actual, truth))
    if distance(ours, theirs) <= min(norm(wrong.tolerance) / 2, limit / NOISE_MARGIN):
        yield values_in_another_order()


def _confined(wrong: TensorComparison, ranks: int) -> Iterator[Cause]:
    """To one stretch along a dimension, or of the flat tensor, as a shard is."""
    is_wrong = wrong.errors > NOISE_MARGIN * wrong.tolerance
    if not is_wrong.any() or is_wrong.numel() < ENOUGH_ELEMENTS:
        return
    views: dict[int | None, Tensor] = {d: is_wrong.movedim(d, 0) for d in range(is_wrong.dim())}
    views[None] = is_wrong.flatten()
    stretches = {where: _stretch(view) for where, view in views.items()}
    where = min(views, key=lambda where: round(len(stretches[where]) / len(views[where]), 1))
    stretch, length = stretches[where], len(views[where])
    is_dense = views[where][stretch.start : stretch.stop].double().mean() > 1 / 2
    # Had the others been nearly as wrong, they might only have passed.
    stands_out = norm(wrong.errors[~is_wrong]) < UNEXPLAINED * norm(wrong.errors)
    if len(stretch) <= length * max(1 / 2, 1 - 1 / ranks) and is_dense and stands_out:
        is_zero = not wrong.actual[is_wrong].any()
        yield one_wrong_shard(stretch.start, stretch.stop, dimension=where, is_zero=is_zero)


def _stretch(is_wrong: Tensor) -> range:
    places = is_wrong.reshape(len(is_wrong), -1).any(1).nonzero()[:, 0]
    return range(int(places[0]), int(places[-1]) + 1)


def _by_its_spread(wrong: TensorComparison, ranks: int, precision: torch.dtype) -> Iterator[Cause]:
    clear = wrong.errors[wrong.errors > wrong.tolerance]
    if len(clear) >= ENOUGH_ELEMENTS and wrong.errors.median() > clear.median() / 8:
        typical = clear.median()
        if ((clear / typical - 1).abs() < 1 / 4).double().mean() > 3 / 4:
            yield off_by_an_adam_step(typical.item())
    if not wrong.truth.any():
        return
    fitted = fit(wrong.actual, wrong.truth)
    relative = norm(wrong.errors) / fitted.truth
    is_everywhere = 2 * len(clear) > wrong.errors.numel()
    for dtype in (torch.float16, torch.bfloat16):
        eps = torch.finfo(dtype).eps
        if torch.finfo(precision).eps < eps and eps / 8 < relative < eps and is_everywhere:
            yield lower_precision(relative)
    # Of independent terms, one is the whole's mean and a rest of this size.
    rest = abs(fitted.factor) * fitted.truth * math.sqrt(ranks - 1)
    is_a_share = any(math.isclose(fitted.factor, f, rel_tol=0.3) for f in (1, 1 / ranks))
    if ranks > 1 and is_a_share and math.isclose(fitted.rest, rest, rel_tol=0.3):
        yield not_reduced()
