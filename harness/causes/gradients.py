"""What can be wrong with a forward pass, and with the gradient that an optimizer is given."""

import math
from collections.abc import Iterable

from harness.causes import cause


def _listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.3g}" for number in numbers)


@cause
def other_loss(loss: float, truth: float) -> str:
    return f"the forward pass gave {loss:.6g}, not {truth:.6g}"


@cause
def other_number_of_losses(losses: int, micro_batches: int) -> str:
    return f"{losses} losses were computed for {micro_batches} micro-batches"


@cause
def non_finite_gradient() -> str:
    return "a non-finite value reached the optimizer"


@cause
def no_gradient() -> str:
    return "no gradient reached the optimizer"


@cause
def shard_boundary(
    tensor: str,
    elements: int,
    positions: tuple[int, ...] = (),
    first: int | None = None,
    last: int | None = None,
) -> str:
    """A few wrong elements are listed in `positions`. Many lie from `first` to `last`."""
    places = ", ".join(map(str, positions)) if positions else f"{first} to {last}"
    return f"a shard boundary: of {elements} elements of {tensor}, wrong only at {places}"


@cause
def not_clipped(factor: float) -> str:
    return f"{factor:.2f}x the truth: not clipped"


@cause
def summed_not_averaged(factor: float) -> str:
    return f"{factor:.2f}x the truth: summed, not averaged"


@cause
def divided_too_often(divisor: int) -> str:
    return f"1/{divisor} of the truth: divided once too often"


@cause
def constant_factor(factor: float) -> str:
    return f"{times_the_truth(factor)}: a constant factor"


def times_the_truth(factor: float) -> str:
    """With enough decimals to tell the factor from 1."""
    gap = abs(factor - 1)
    decimals = round(-math.log10(gap)) if 0 < gap < 0.01 else 2
    return f"{factor:.{decimals}f}x the truth"


@cause
def stale_gradient() -> str:
    return "the last step's gradient: stale"


@cause
def gradient_not_cleared() -> str:
    return "the last step's gradient was not cleared"


@cause
def ranks_left_out(ranks: tuple[int, ...]) -> str:
    return f"no gradient from data-parallel rank {_listed(ranks)}"


@cause
def micro_batches_left_out(micro_batches: tuple[int, ...]) -> str:
    return f"no gradient from micro-batch {_listed(micro_batches)}"


@cause
def one_micro_batch_left_out(micro_batch: int, rank: int) -> str:
    return f"no gradient from micro-batch {micro_batch} of data-parallel rank {rank}"


@cause
def micro_batches_weighted_unequally(weights: tuple[float, ...]) -> str:
    return f"the micro-batches count {_listed(weights)} times, not once each"


@cause
def ranks_weighted_unequally(weights: tuple[float, ...]) -> str:
    return f"the data-parallel ranks count {_listed(weights)} times, not once each"


@cause
def lower_precision(error: float) -> str:
    """`error` is relative to the size of the true values."""
    return f"an error of {error:.1e} throughout: lower precision than was asked for"


@cause
def biased_by_a_factor(factor: float, steps: int) -> str:
    gap = abs(factor - 1)
    digits = 2 if gap > 0.05 else 3 if gap > 0.005 else 4
    return f"{factor:.{digits}f} times what it should be, {_no_such_bias(steps)}"


@cause
def biased_by_an_offset(is_above: bool, steps: int) -> str:
    side = "above" if is_above else "below"
    return f"its elements lie {side} what they should be, {_no_such_bias(steps)}"


def _no_such_bias(steps: int) -> str:
    return f"on average over {steps} steps: rounding has no such bias"


@cause
def other_norm_reported(reported: float, truth: float) -> str:
    return f"the engine reports {reported:.4g} for a norm of {truth:.4g}"


@cause
def rounded_buffer(buffer: str, dtype: str, share: float) -> str:
    return f"the engine rounds {buffer} to {dtype}, which moves the gradient by {share:.0%}"


@cause
def not_loosely_close() -> str:
    return "not loose_close to a free-running DDP"
