"""Which ranks compute the references."""

import functools
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from harness.checks.bench import Bench
from harness.engines.recipe import Placement


@dataclass(frozen=True)
class Team:
    """The ranks of one model-parallel replica would repeat each other, so one stands for all."""

    placement: Placement
    computes: bool = True
    stands_for: int = 1  # ranks, itself included
    group: dist.ProcessGroup | None = None  # of those that compute, unless all do

    @classmethod
    def of(cls, bench: Bench, placement: Placement | None) -> "Team":
        rank, world_size = bench.env.rank, bench.env.world_size
        placement = placement or Placement(rank, world_size)
        # Each rank is held to the running statistics of its own reference.
        if placement.data_size == world_size or bench.traits.running_stats:
            return cls(placement)
        data_ranks: list[Any] = [None] * world_size
        dist.all_gather_object(data_ranks, placement.data_rank)
        firsts = tuple(sorted(map(data_ranks.index, range(placement.data_size))))
        group = _group_of(firsts, dist.group.WORLD)
        return cls(placement, rank in firsts, world_size // placement.data_size, group)


@functools.cache
def _group_of(ranks: tuple[int, ...], world: object) -> dist.ProcessGroup:
    """Kept for as long as this `world` lives: a new group costs a rendezvous."""
    return dist.new_group(list(ranks))
