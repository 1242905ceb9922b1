"""Whether weights that were drawn, perhaps shard by shard, look like the plain model's."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from harness.causes.state import never_drawn, other_distribution, shards_drawn_alike
from harness.judge.tensors import holds
from harness.judge.trace import Figure

STANDARD_ERRORS = 8
# Fewer say nothing of their spread, and could equal another shard's by chance.
FEWEST_ELEMENTS = 16


def beginning(values: Tensor) -> tuple[float, ...]:
    return tuple(values[:FEWEST_ELEMENTS].tolist())


def drawn_figures(name: str, values: Tensor, plain: Tensor, whose: str) -> Iterator[Figure]:
    """`values` are flat, and may be a slice. `plain` is whole, and `whose` names it."""
    ours, theirs = values.double(), plain.double()
    yield holds("initial weights", name, bool(ours.isfinite().all()), never_drawn())
    if len(ours) < FEWEST_ELEMENTS or not ours.isfinite().all():
        return
    (spread, mean), (true_spread, true_mean) = torch.std_mean(ours), torch.std_mean(theirs)
    share = STANDARD_ERRORS / math.sqrt(len(ours))
    rounding = torch.finfo(torch.bfloat16).eps * true_mean.abs()
    cause = other_distribution(
        mean=float(mean),
        spread=float(spread),
        true_mean=float(true_mean),
        true_spread=float(true_spread),
        whose=whose,
    )
    is_centred = (mean - true_mean).abs() <= share * math.sqrt(2) * true_spread + rounding
    widest, narrowest = max(spread, true_spread), min(spread, true_spread)
    is_as_wide = widest <= narrowest * math.exp(share) + rounding
    yield holds("initial weights", name, bool(is_centred and is_as_wide), cause)


def repeated_figures(
    name: str, values: Tensor, other_shards: Mapping[int, tuple[float, ...]]
) -> Iterator[Figure]:
    """`other_shards` are the beginnings of other slices, by the ranks that hold them."""
    start = beginning(values)
    for rank, other in other_shards.items() if len(values) >= FEWEST_ELEMENTS else ():
        cause = shards_drawn_alike(rank)
        yield holds("initial weights", name, other != start or len(set(start)) < 4, cause)
