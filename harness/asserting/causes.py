"""Names what is wrong with a tensor, where its numbers show it. It decides nothing."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from harness.asserting.comparison import Comparison
from harness.judge.causes import UNEXPLAINED, constant_factor
from harness.judge.decide import NOISE_MARGIN
from harness.judge.tensors import distance, fit, norm

# With fewer elements, any pattern may come by chance.
ENOUGH_ELEMENTS = 16


def likely_cause(wrong: Comparison, ranks: int, precision: torch.dtype) -> str:
    if not wrong.errors.isfinite().all():
        return "an infinity or a NaN is not as in the reference"
    actual, truth = (each.nan_to_num(0, 0, 0) for each in (wrong.actual, wrong.truth))
    finite = Comparison(actual, truth, wrong.tolerance)
    explanations = (*_as_a_whole(finite), *_confined(finite, ranks))
    if actual.numel() >= ENOUGH_ELEMENTS:
        explanations += (*_by_its_spread(finite, ranks, precision),)
    return next(iter(explanations), "")


def _as_a_whole(wrong: Comparison) -> Iterator[str]:
    actual, truth = wrong.actual, wrong.truth
    limit = UNEXPLAINED * norm(wrong.errors)
    if not actual.any():
        yield "it is all zero: never computed, or never applied"
    if truth.any() and (fitted := fit(actual, truth)).rest < limit:
        cause = constant_factor(fitted.factor)
        yield cause.removesuffix(": a constant factor") if actual.numel() == 1 else cause
    if actual.numel() > 1 and distance(actual - (offset := (actual - truth).mean()), truth) < limit:
        yield f"every element is off by {offset.item():+.3g}"
    ours, theirs = (each.flatten().sort().values for each in (actual, truth))
    if distance(ours, theirs) <= min(norm(wrong.tolerance) / 2, limit / NOISE_MARGIN):
        yield "the right values in another order: shards joined wrongly, or transposed"


def _confined(wrong: Comparison, ranks: int) -> Iterator[str]:
    """To one stretch along a dimension, or of the flat tensor, as a shard is."""
    is_wrong = wrong.errors > NOISE_MARGIN * wrong.tolerance
    if not is_wrong.any() or is_wrong.numel() < ENOUGH_ELEMENTS:
        return
    views = {f"of dimension {d}": is_wrong.movedim(d, 0) for d in range(is_wrong.dim())}
    views["of its elements"] = is_wrong.flatten()
    stretches = {where: _stretch(view) for where, view in views.items()}
    where = min(views, key=lambda where: round(len(stretches[where]) / len(views[where]), 1))
    stretch, length = stretches[where], len(views[where])
    is_dense = views[where][stretch.start : stretch.stop].double().mean() > 1 / 2
    # Had the others been nearly as wrong, they might only have passed.
    stands_out = norm(wrong.errors[~is_wrong]) < UNEXPLAINED * norm(wrong.errors)
    if len(stretch) <= length * max(1 / 2, 1 - 1 / ranks) and is_dense and stands_out:
        zero = ", where it is zero" * (not wrong.actual[is_wrong].any())
        yield f"one shard or its edge: wrong only at {stretch.start}:{stretch.stop} {where}{zero}"


def _stretch(is_wrong: Tensor) -> range:
    places = is_wrong.reshape(len(is_wrong), -1).any(1).nonzero()[:, 0]
    return range(int(places[0]), int(places[-1]) + 1)


def _by_its_spread(wrong: Comparison, ranks: int, precision: torch.dtype) -> Iterator[str]:
    clear = wrong.errors[wrong.errors > wrong.tolerance]
    if len(clear) >= ENOUGH_ELEMENTS and wrong.errors.median() > clear.median() / 8:
        typical = clear.median()
        if ((clear / typical - 1).abs() < 1 / 4).double().mean() > 3 / 4:
            yield (
                f"elements are off by about {typical.item():.2g}, up or down: "
                "in weights, a step of Adam that is missing, repeated or of another size"
            )
    if not wrong.truth.any():
        return
    fitted = fit(wrong.actual, wrong.truth)
    relative = norm(wrong.errors) / fitted.truth
    is_everywhere = 2 * len(clear) > wrong.errors.numel()
    for dtype in (torch.float16, torch.bfloat16):
        eps = torch.finfo(dtype).eps
        if torch.finfo(precision).eps < eps and eps / 8 < relative < eps and is_everywhere:
            yield f"an error of {relative:.1e} throughout: lower precision than was asked for"
    # Of independent terms, one is the whole's mean and a rest of this size.
    rest = abs(fitted.factor) * fitted.truth * math.sqrt(ranks - 1)
    is_a_share = any(math.isclose(fitted.factor, f, rel_tol=0.3) for f in (1, 1 / ranks))
    if ranks > 1 and is_a_share and math.isclose(fitted.rest, rest, rel_tol=0.3):
        yield "it is like one rank's share alone: not reduced over the ranks"
