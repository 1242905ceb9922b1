"""Which rank does what: its place on each axis of parallelism, and who holds the same slices."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

Slice = TypeVar("Slice", bound=Hashable)


class Groups(NamedTuple):
    """One rank's process groups, each as a tuple of ranks. An axis that is not used is empty.

    This is what a library knows on one rank. The data axis is whatever the others leave.
    """

    context: tuple[int, ...] = ()  # each has a part of every sequence
    tensor: tuple[int, ...] = ()  # each has a part of every layer
    pipeline: tuple[int, ...] = ()  # each has some of the layers, in this order
    expert: tuple[int, ...] = ()  # each has some of the experts, and may read its own samples

    @property
    def axes(self) -> list[str]:
        """The names of the axes that are in use."""
        return [axis for axis, ranks in self._asdict().items() if ranks]


class Place(NamedTuple):
    """A rank's index on each axis."""

    data: int = 0
    context: int = 0
    tensor: int = 0
    pipeline: int = 0
    expert: int = 0


class Topology:
    """Ranks with one index on the data axis work on the same samples together."""

    def __init__(self, groups_by_rank: Mapping[int, Groups]) -> None:
        self.groups = dict(sorted(groups_by_rank.items()))
        # The lowest rank at each index of the data axis.
        self.data_ranks: list[int] = []
        self._data_index: dict[int, int] = {}
        for rank in self.groups:
            if rank not in self._data_index:
                self._join(rank, data_index=len(self.data_ranks))
                self.data_ranks.append(rank)

    def _join(self, first: int, data_index: int) -> None:
        waiting = [first]
        while waiting:
            rank = waiting.pop()
            if rank in self.groups and rank not in self._data_index:
                self._data_index[rank] = data_index
                groups = self.groups[rank]
                waiting += [*groups.context, *groups.tensor, *groups.pipeline]

    def place(self, rank: int) -> Place:
        groups = self.groups[rank]._asdict()
        indices = {axis: ranks.index(rank) for axis, ranks in groups.items() if ranks}
        return Place(data=self._data_index[rank], **indices)

    def tensor_group(self, rank: int) -> tuple[int, ...]:
        return self.groups[rank].tensor or (rank,)


def replicas(
    slices_by_rank: Iterable[tuple[int, Mapping[str, Slice]]],
) -> dict[str, dict[Slice, list[int]]]:
    """By a parameter's name and then by slice, the ranks that hold that slice."""
    found: dict[str, dict[Slice, list[int]]] = {}
    for rank, slices in slices_by_rank:
        for name, held in slices.items():
            found.setdefault(name, {}).setdefault(held, []).append(rank)
    return found
