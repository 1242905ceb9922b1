"""Which ranks hold which slices of a model's tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from harness.judge.slices import Region
from harness.topology import replicas


class Holders:
    """Ranks that hold the same region are replicas. The first of them is judged for all."""

    def __init__(self, rank: int, regions_by_rank: Sequence[Mapping[str, Region]]) -> None:
        self.rank, self.by_rank = rank, regions_by_rank
        self.own = regions_by_rank[rank]
        self.of = replicas(enumerate(regions_by_rank))
        self.judged = {name: at for name, at in self.own.items() if not self.replica(name, rank)}
        # As `Figure.replica` wants it: for the tensors of which this rank holds only a part.
        self.partial = {n: self.replica(n, rank) for n, at in self.own.items() if not at.is_whole}

    def replica(self, name: str, rank: int) -> int:
        region = self.by_rank[rank].get(name)
        return 0 if region is None else self.of[name][region].index(rank)

    def peers(self, name: str) -> list[int]:
        """The ranks that hold what this one does of a tensor, itself included."""
        return self.of[name][self.own[name]]

    def without_replicas(self) -> "Holders":
        firsts = [
            {name: region for name, region in regions.items() if not self.replica(name, rank)}
            for rank, regions in enumerate(self.by_rank)
        ]
        return Holders(self.rank, firsts)


class Spread(NamedTuple):
    """Tensors that lie on the ranks in slices."""

    holders: Holders
    own: Mapping[str, Tensor]  # flat
