"""Names what is wrong with the move that a step made."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor

from harness.causes import Cause
from harness.causes import effects as causes
from harness.events.sketch import sketch_region
from harness.events.steps import Sharded, Step
from harness.judge.diagnosis import UNEXPLAINED
from harness.judge.tensors import Gap, distance, fit, norm

# In fewer elements, rounding may take any of the forms below by chance.
FEWEST_ELEMENTS = 8
LEAST_FACTOR = 0.02  # by which a step is off, as a norm in bf16 is by less


def why_another_move(step: Step, name: str, expected: Tensor, was_right: bool) -> Cause:
    """`expected` is the baseline's move. `was_right` says that the earlier steps made theirs."""
    old = step.before.whole(name).double().flatten()
    move = step.after.whole(name).double().flatten() - old
    if len(old) >= FEWEST_ELEMENTS:
        for cause in _explanations(step, name, old, move, expected.double().flatten()):
            return cause
    if was_right:
        return causes.wrong_only_with_a_state()
    return causes.other_effect(is_of_a_shard=name in step.placed)


def is_reduced_unseen(step: Step, name: str) -> bool:
    """Whether its replicas are not known to have stepped with one gradient."""
    return name in step.averaged or step.has_unseen_gradient(name)


def why_replicas_end_apart(step: Step, name: str, rank: int, first: int) -> Cause:
    def values(weights: Sharded, rank: int) -> Tensor:
        return step.store.values(weights.by_rank[rank][name])

    moved, first_moved = (values(step.after, r) != values(step.before, r) for r in (rank, first))
    return causes.replicas_not_joined(rank, first, is_stale=not (moved & first_moved).any())


def why_copies_differ(step: Step, wrong: Collection[str]) -> Cause | None:
    """For gradients that nothing else explains. A wrong pass would spoil the first layer's too."""
    names = [name for name in step.first_names if name in step.gradients]
    are_copies = all(name in step.groups and step.groups[name][0].is_of_copies for name in wrong)
    if len(step.data_ranks) > 1 and wrong and are_copies and names[0] not in wrong:
        return causes.wrong_in_the_copies()
    return None


def scales_each_shard(
    step: Step, sketches: Callable[[str], tuple[Tensor, Tensor]], names: Iterable[str]
) -> Cause | None:
    """If each rank's copies have the baseline's gradient, times a factor of that rank's own."""
    gaps: dict[int, list[Gap]] = {}
    for name in names:
        if name in step.gradients and step.groups[name][0].is_of_copies:
            ours, theirs = sketches(name)
            for region, ranks in step.gradients.replicas[name].items():
                sums = sketch_region(region)
                gaps.setdefault(ranks[0], []).append(Gap.of(sums.of(ours), sums.of(theirs)))
    totals = [Gap.total(of_a_rank) for of_a_rank in gaps.values()]
    factors = [gap.fit().factor for gap in totals if gap.truth]
    if not factors or max(factors) - min(factors) < LEAST_FACTOR:
        return None
    unexplained = math.hypot(*(gap.fit().rest for gap in totals))
    if unexplained < UNEXPLAINED * math.sqrt(sum(gap.squared for gap in totals)):
        return causes.shards_scaled_apart(min(factors), max(factors))
    return None


def is_plain(cause: Cause | None) -> bool:
    """Whether it rules rounding out."""
    if cause is None:
        return False
    return not (cause.is_a(causes.other_effect) or cause.is_a(causes.wrong_only_with_a_state))


def _explanations(
    step: Step, name: str, old: Tensor, move: Tensor, expected: Tensor
) -> Iterator[Cause]:
    error = distance(move, expected)
    if not move.any():
        yield causes.not_moved()
    if not expected.any():
        yield causes.moved_only_by_the_command()
    multiple = fit(without(move, old), without(expected, old))  # and so without weight decay
    excess = abs(multiple.factor - 1)
    explained = multiple.truth * min(excess, abs(multiple.factor))
    if excess > LEAST_FACTOR and multiple.rest < UNEXPLAINED * explained:
        why = why_this_factor(multiple.factor, ranks=len(step.data_ranks))
        if name in step.placed and not why:
            why = causes.scaled_by_its_shard()
        yield causes.multiple_of_the_step(multiple.factor, why)
    first, last = _longest_standstill(move)
    rest = torch.cat([(move - expected)[:first], (move - expected)[last + 1 :]])
    if last - first + 1 >= FEWEST_ELEMENTS / 2 and norm(rest) < UNEXPLAINED * error:
        yield causes.moved_in_part(len(move), first, last)
    decay = fit(move - expected, old)
    if old.any() and decay.rest < UNEXPLAINED * error:
        yield causes.other_weight_decay(is_less=decay.factor > 0)
    if name in step.averaged and _follows_single_ranks(step, name, move, expected):
        yield causes.steps_with_one_ranks_gradient()


def without(vector: Tensor, direction: Tensor) -> Tensor:
    """The part of it that is at right angles to that direction."""
    return vector - fit(vector, direction).factor * direction if direction.any() else vector


def why_this_factor(factor: float, ranks: int) -> Cause | None:
    if ranks > 1 and abs(factor / ranks - 1) < 0.05:
        return causes.summed_inside_the_step()
    if ranks > 1 and abs(factor * ranks - 1) < 0.05:
        return causes.divided_twice_inside_the_step()
    return None


def _longest_standstill(move: Tensor) -> tuple[int, int]:
    """The first and the last of the most elements in a row that did not move."""
    edges = torch.cat([torch.tensor([-1]), move.nonzero().flatten(), torch.tensor([len(move)])])
    widest = int(edges.diff().argmax())
    return int(edges[widest]) + 1, int(edges[widest + 1]) - 1


def _follows_single_ranks(step: Step, name: str, move: Tensor, expected: Tensor) -> bool:
    """Whether, in each rank's share of the tensor, the error goes with one rank's own gradient.

    What a rank's gradient has beyond the mean is part of no correct step.
    """
    parts = [gradient.part for gradient in step.gradient_slices[name].values()]
    if not all(part.has_values and part.region.is_whole for part in parts):
        return False
    gradients = torch.stack([step.store.values(part).double() for part in parts])
    mean = gradients.mean(0)
    surpluses = torch.stack([without(gradient - mean, mean) for gradient in gradients])
    cosines = [
        torch.cosine_similarity(shares, error[None], dim=1, eps=1e-30).max().item()
        for shares, error in zip(
            surpluses.chunk(len(parts), dim=1), (expected - move).chunk(len(parts)), strict=True
        )
    ]
    by_chance = 2.5 / (len(move) / len(cosines)) ** 0.5
    return sum(cosines) / len(cosines) > max(0.25, min(by_chance, 0.8))
