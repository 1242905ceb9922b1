"""Whether dropout's masks were drawn as they would be on one device."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.causes.dropout import (
    mask_drawn_again,
    other_dropout_rates,
    other_masks_for_a_shared_activation,
    recomputed_with_other_masks,
    same_mask_for_a_split_activation,
    same_masks_on_data_parallel_ranks,
)
from harness.judge.tensors import holds
from harness.judge.trace import Figure

# Two masks are held to differ only where chance makes them equal less often than this.
CHANCE = 1e-9


class Draw(NamedTuple):
    rate: float
    elements: int  # that were drawn apart
    given: int  # a checksum of the input
    mask: int  # and of the mask
    recomputed: bool

    @property
    def is_telling(self) -> bool:
        return self.elements * math.log(self.rate**2 + (1 - self.rate) ** 2) < math.log(CHANCE)


class RankDraws(NamedTuple):
    data_rank: int
    stage: frozenset[str]  # the modules that it holds
    draws: Sequence[Draw]

    @property
    def forward(self) -> list[Draw]:
        return [draw for draw in self.draws if not draw.recomputed]

    @property
    def masks(self) -> set[int]:
        return {draw.mask for draw in self.forward if draw.is_telling}


def mask_figures(own: RankDraws, others: Sequence[RankDraws], earlier: set[int]) -> list[Figure]:
    """Of one step. `earlier` are the telling masks of this rank's steps before it."""
    forward = Counter(draw.mask for draw in own.forward if draw.is_telling)
    drawn = {(draw.given, draw.mask) for draw in own.forward}
    recomputes_alike = all((d.given, d.mask) in drawn for d in own.draws if d.recomputed)
    is_fresh = earlier.isdisjoint(forward) and max(forward.values(), default=1) == 1
    figures = [
        holds(
            "recomputed dropout",
            "",
            recomputes_alike,
            recomputed_with_other_masks(),
        ),
        holds("repeated dropout", "", is_fresh, mask_drawn_again()),
    ]
    for other in others:
        if other.stage == own.stage:
            figures += _between_ranks(own, other)
    return figures


def _between_ranks(own: RankDraws, other: RankDraws) -> Iterator[Figure]:
    if own.data_rank != other.data_rank:
        cause = same_masks_on_data_parallel_ranks()
        yield holds("data-parallel dropout", "", own.masks.isdisjoint(other.masks), cause)
        return
    for ours, theirs in zip(own.forward, other.forward, strict=False):
        if ours.given == theirs.given:
            cause = other_masks_for_a_shared_activation()
            yield holds("replicated dropout", "", ours.mask == theirs.mask, cause)
        elif ours.is_telling:
            cause = same_mask_for_a_split_activation()
            yield holds("split dropout", "", ours.mask != theirs.mask, cause)


def rate_figure(ranks: Sequence[RankDraws], expected: set[float]) -> Figure:
    rates = {draw.rate for rank in ranks for draw in rank.draws}
    cause = other_dropout_rates(tuple(sorted(rates)), expected=tuple(sorted(expected)))
    return holds("dropout rates", "", rates == expected, cause)
