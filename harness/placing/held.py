"""The tensors that a run's ranks hold, before it is known which are replicas of each other."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from harness.events.recording import Recording
from harness.events.records import Part
from harness.events.steps import Sharded, Step
from harness.judge.slices import Region


@dataclass(frozen=True, eq=False)
class Held:
    """A parameter as a script made it. Several ranks share one if FSDP or ZeRO has cut it."""

    name: str
    aliases: tuple[str, ...]  # its other names, if it is tied
    ranks: tuple[int, ...]
    parts: tuple[Part, ...]  # its initial weights
    step: Step  # the first that has it
    is_trained: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].region.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def role(self) -> str:
        return role_of(self.name)

    @property
    def roles(self) -> set[str]:
        return set(map(role_of, (self.name, *self.aliases)))

    @property
    def kind(self) -> Hashable:
        """In an `nn.Sequential`, a norm's gain has the same role as a linear layer's weight."""
        return self.role, len(self.shape), self.is_constant

    @property
    def initial(self) -> Hashable:
        """Equal for tensors that start with the same bits."""
        return frozenset((part.region, part.digest) for part in self.parts)

    def values(self) -> Tensor:
        return self.step.store.whole(self.parts)

    @functools.cached_property
    def is_constant(self) -> bool:
        """As a norm's gain or a zero bias is. Its values say nothing of where it belongs."""
        flat = self.values().reshape(-1)
        return all(bool((piece == flat[:1]).all()) for piece in (flat[:64], flat))

    def digests_in(self, tensors: Sharded) -> Hashable:
        parts = (tensors.by_rank.get(rank, {}).get(self.name) for rank in self.ranks)
        return frozenset((part.region, part.digest) for part in parts if part)


def role_of(name: str) -> str:
    """The name without the numbers of its layer and its expert."""
    return re.sub(r"\d+(?=\.)", "#", name)


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+(?=\.)", name)))


def grouped(tensors: Iterable[Held], key: Callable[[Held], Hashable]) -> list[list[Held]]:
    """In the order in which each key first occurs."""
    groups: dict[Hashable, list[Held]] = {}
    for held in tensors:
        groups.setdefault(key(held), []).append(held)
    return list(groups.values())


def held_tensors(run: Recording) -> list[Held]:
    """By rank, and then in the model's order. Copies that a rank never uses are left out."""
    idle, known, found = idle_copies(run), set[str](), []
    for step in run.steps:
        holders: defaultdict[str, dict[int, Part]] = defaultdict(dict)
        aliases: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        for rank, began in step.began.items():
            for name, first_name in began.first_names.items():
                part = step.working.by_rank[rank].get(name)
                if name != first_name:
                    aliases[rank, first_name].append(name)
                elif part and name not in known and (rank, name) not in idle:
                    holders[name][rank] = part
        for name, parts in holders.items():
            for ranks in _sharing_one_tensor(parts):
                held = Held(
                    name=name,
                    aliases=tuple(aliases[ranks[0], name]),
                    ranks=tuple(ranks),
                    parts=tuple(parts[rank] for rank in ranks),
                    step=step,
                    is_trained=name in run.trained,
                )
                found.append(held)
        known.update(holders)
    positions = {
        (rank, name): position
        for step in run.steps
        for rank, began in step.began.items()
        for position, name in enumerate(began.first_names)
    }
    return sorted(found, key=lambda held: (held.ranks[0], positions[held.ranks[0], held.name]))


def _sharing_one_tensor(parts: dict[int, Part]) -> list[list[int]]:
    """Each slice joins the first tensor that still lacks it, since ranks lie on a regular mesh."""
    tensors: list[list[int]] = []
    for rank, part in parts.items():
        for ranks in tensors:
            if all(_are_apart(part.region, parts[other].region) for other in ranks):
                ranks.append(rank)
                break
        else:
            tensors.append([rank])
    return tensors


def _are_apart(one: Region, other: Region) -> bool:
    if one.shape != other.shape or one.is_whole or other.is_whole:
        return False
    if one.cuts != other.cuts:
        return True
    return one.span.stop <= other.span.start or other.span.stop <= one.span.start


def idle_copies(run: Recording) -> set[tuple[int, str]]:
    """Each with its rank. A script may build the whole model everywhere, and run a part of it.

    It shows by two ranks that each compute, in every step, a gradient that the other never does.
    Experts that get no token may look so too, but they are no copies of the other rank's.
    """
    steps = [step for step in run.taken if step.ranks == run.steps[0].ranks]
    if not steps or any(steps[0].process.groups):
        return set()
    always, ever, known = {}, {}, {}
    for rank in steps[0].ranks:
        with_gradient = [step.began[rank].with_gradient for step in steps]
        ever[rank] = frozenset.union(*with_gradient)
        # A head that starts as zeros gives the stages before it no gradient in the first step.
        always[rank] = ever[rank].intersection(*filter(None, with_gradient))
        working = steps[0].working.by_rank[rank]
        known[rank] = {name for name, part in working.items() if part.region.is_whole}
    idle, first = set[tuple[int, str]](), steps[0]
    for rank, other in itertools.permutations(always, 2):
        if (always[other] & known[rank]) - ever[rank] and always[rank] - ever[other]:
            unused = (ever[other] & known[rank]) - ever[rank]
            ours, theirs = first.working.by_rank[rank], first.working.by_rank[other]
            are_copies = all(ours[n].digest == theirs[n].digest for n in unused & theirs.keys())
            if are_copies or not {rank, other} <= first.losses.keys():
                idle |= {(rank, name) for name in unused}
    return idle


def has_distinct_ranks(run: Recording) -> bool:
    """Whether ranks hold other tensors than each other, in a way that no library has described."""
    step = run.steps[0]
    if len(step.ranks) == 1:
        return False
    names = {frozenset(began.first_names) for began in step.began.values()}
    is_described = step.process.groups.pipeline or step.process.groups.expert
    if len(names) > 1 and not is_described:
        return True
    for name, regions in step.working.replicas.items():
        if len({region.shape for region in regions}) > 1 or step.working.unequal_replicas(name):
            return True
    return bool(idle_copies(run))


def shapes_in(steps: Sequence[Step]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Of all parameters, under each of their names."""
    for step in steps:
        for name, regions in step.working.replicas.items():
            yield from ((name, region.shape) for region in regions)


def has_the_same_tensors(command: Recording, baseline: Recording) -> bool:
    """Whether each tensor that one of them trains is in the other, by its name and its shape."""
    steps = min(len(command.steps), len(baseline.steps))
    ours, theirs = set(shapes_in(command.steps[:steps])), set(shapes_in(baseline.steps[:steps]))
    in_both = dict(ours).keys() & dict(theirs).keys()
    trained = command.trained | baseline.trained
    if any(name in trained or name in in_both for name, _ in ours ^ theirs):
        return False
    if idle_copies(baseline):
        return False
    first, other = command.steps[0], baseline.steps[0]
    return not (_ties_across_ranks(first, other) or _ties_across_ranks(other, first))


def _ties_across_ranks(step: Step, other: Step) -> bool:
    """Whether a weight that the other has tied is here two tensors, on different stages."""
    return any(
        step.first_names.get(name) != step.first_names.get(first_name)
        and not set(step.working.ranks(name)) & set(step.working.ranks(first_name))
        for name, first_name in other.first_names.items()
        if name in step.first_names
    )
