"""Tells replicas from shards by one run alone: for a command without a baseline, or a baseline.

Tensors of one name are replicas if they get the same gradient, or if they start from the same drawn
weights. Tensors that differ in both are shards or other layers. But constant ones start alike
whatever they are, and experts look like a layer that the script forgot to synchronise. Where the
rest of the ranks' tensors does not settle it, they are kept apart and named as uncertain.
"""

import collections
import functools
from collections.abc import Hashable
from typing import NamedTuple

from harness.events.recording import Recording
from harness.events.steps import TENSOR_PARALLEL_ROUNDINGS
from harness.judge.tensors import distance, norm
from harness.placing.held import Held, grouped, held_tensors


class Separated(NamedTuple):
    replicas: list[list[Held]]  # each list is one tensor
    uncertain: list[str]  # names that may be shards, or replicas that have parted


def separate(run: Recording) -> Separated:
    return _Separation(run).result()


def names_of(replicas: list[list[Held]]) -> list[str]:
    """One for each tensor. A name that several have gets the first rank of each."""
    counts = collections.Counter(same[0].name for same in replicas)
    firsts = (same[0] for same in replicas)
    return [h.name if counts[h.name] == 1 else f"{h.name}[rank {h.ranks[0]}]" for h in firsts]


class _Separation:
    def __init__(self, run: Recording) -> None:
        self._step = (run.taken or run.steps)[0]
        self._tensors = held_tensors(run)
        self._drawn: dict[int, dict[str, Held]] = {rank: {} for rank in self._step.ranks}
        for held in self._tensors:
            for rank in held.ranks if not held.is_constant else ():
                self._drawn[rank][held.name] = held
        by_name = grouped(self._tensors, lambda held: held.name)
        self._of_its_name = {same[0].name: same for same in by_name}
        self._positions = {held: position for position, held in enumerate(self._tensors)}
        self._uncertain: dict[str, None] = {}
        self._likeness = functools.cache(self._likeness_of_ranks)

    def result(self) -> Separated:
        replicas: list[list[Held]] = []
        for same_name in grouped(self._tensors, lambda held: (held.name, held.shape)):
            found: list[list[Held]] = []
            for held in same_name:
                same = [group for group in found if self._get_the_same_gradient(held, group[0])]
                same = same or [group for group in found if self._are_replicas(held, group[0])]
                if same:
                    same[0].append(held)
                else:
                    found.append([held])
            replicas += found
        return Separated(self._with_ties(replicas), list(self._uncertain))

    def _with_ties(self, replicas: list[list[Held]]) -> list[list[Held]]:
        """Two stages may each have a name of their own for the weight that they share."""
        firsts: dict[Hashable, list[Held]] = {}
        tied = []
        for same in replicas:
            first = firsts.setdefault(same[0].initial, same)
            is_apart = not {r for h in first for r in h.ranks} & {r for h in same for r in h.ranks}
            if is_apart and self._get_the_same_gradient(same[0], first[0]):
                first += same
            else:
                tied.append(same)
        return sorted(tied, key=lambda same: self._positions[same[0]])

    def _get_the_same_gradient(self, held: Held, other: Held) -> bool:
        step, sketches = self._step, []
        for tensor in (held, other):
            slices = step.gradient_slices.get(tensor.name, {})
            # Under ZeRO the ranks hold the whole weights, and each steps only a slice of them.
            alike = [t for t in self._of_its_name[tensor.name] if t.initial == tensor.initial]
            ranks = [*tensor.ranks, *(rank for t in alike for rank in t.ranks)]
            by_region = {slices[r].part.region: slices[r].part for r in ranks[::-1] if r in slices}
            parts = list(by_region.values())
            if not parts:
                return False
            sketches.append(step.store.sketch(parts))
        size = norm(sketches[0])
        return size > 0 and distance(*sketches) <= TENSOR_PARALLEL_ROUNDINGS * step.eps * size

    def _likeness_of_ranks(self, rank: int, other: int) -> set[bool]:
        """For each drawn tensor, whether both ranks start it alike."""
        ours, theirs = self._drawn[rank], self._drawn[other]
        return {
            name in ours and name in theirs and ours[name].initial == theirs[name].initial
            for name in ours.keys() | theirs.keys()
        }

    def _is_described(self, rank: int, other: int) -> bool:
        """Whether a library has cut some tensor between the two, and so has described them all."""
        ours, theirs = self._drawn[rank], self._drawn[other]
        return any(theirs.get(name) is held for name, held in ours.items())

    def _are_stages(self, rank: int, other: int) -> bool:
        step = self._step
        if step.topology.place(rank).pipeline != step.topology.place(other).pipeline:
            return True
        return (rank in step.losses, bool(step.micro_batches(rank))) != (
            other in step.losses,
            bool(step.micro_batches(other)),
        )

    def _is_a_later_stage(self, rank: int) -> bool:
        return bool(self._step.samples()) and not self._step.micro_batches(rank)

    def _are_replicas(self, held: Held, other: Held) -> bool:
        """Of two that get different gradients, or none."""
        step, ranks = self._step, (held.ranks[0], other.ranks[0])
        likeness = self._likeness(*ranks)
        is_tensor_parallel = step.read_the_same(*ranks)
        if held.initial != other.initial:
            if self._is_described(*ranks):
                return True
            if not (
                is_tensor_parallel or self._are_stages(*ranks) or self._is_a_later_stage(ranks[0])
            ):
                self._uncertain[held.name] = None
            return False
        if not held.is_constant or False not in likeness or self._is_described(*ranks):
            return True
        module = held.name.rpartition(".")[0]
        ours, theirs = (self._drawn[rank] for rank in ranks)
        if beside := [n for n in ours if n.rpartition(".")[0] == module and n in theirs]:
            return all(ours[name].initial == theirs[name].initial for name in beside)
        if not held.is_trained:
            return True
        if is_tensor_parallel or True in likeness:
            self._uncertain[held.name] = None
        return False
