"""Which ranks compute the references, and when."""

import contextlib
import functools
import os
from dataclasses import dataclass

import torch.distributed as dist

from harness.collectives.messages import from_all_ranks
from harness.ranks.process_group import shares_a_gpu
from harness.reference.setup import Setup
from harness.workload.threads import on_cores


@dataclass(frozen=True)
class ComputingRanks:
    """The ranks of one model-parallel replica would repeat each other, so one stands for all."""

    ranks: tuple[int, ...]
    # Those that compute at once. Ranks that share their memory take turns with a heavy model.
    turns: tuple[tuple[int, ...], ...]
    stand_in: int  # the rank that computes for this one

    @classmethod
    def of(cls, setup: Setup) -> "ComputingRanks":
        env, traits = setup.context.env, setup.context.traits
        ranks, stand_in = tuple(range(env.world_size)), env.rank
        # Each rank is held to the running statistics of its own reference.
        if setup.placement.data_size != env.world_size and not traits.running_stats:
            data_ranks = from_all_ranks(setup.placement.data_rank)
            ranks = tuple(sorted(map(data_ranks.index, range(setup.placement.data_size))))
            stand_in = data_ranks.index(setup.placement.data_rank)
        shares_memory = env.device.type == "cpu" or env.emulated or shares_a_gpu(env.rank)
        takes_turns = traits.heavy and any(from_all_ranks(shares_memory))
        return cls(ranks, tuple((rank,) for rank in ranks) if takes_turns else (ranks,), stand_in)

    @property
    def computes(self) -> bool:
        return self.stand_in == dist.get_rank()

    @property
    def group(self) -> dist.ProcessGroup | None:
        """All ranks must ask for it."""
        everyone = len(self.ranks) == dist.get_world_size()
        return None if everyone else _group_of(self.ranks, dist.group.WORLD)

    def cores_of_those_that_wait(self) -> contextlib.AbstractContextManager[None]:
        cores = min(len(self.turns), len(os.sched_getaffinity(0)))
        return on_cores(cores) if cores > 1 else contextlib.nullcontext()


@functools.cache
def _group_of(ranks: tuple[int, ...], world: object) -> dist.ProcessGroup:
    """Kept for as long as this `world` lives: a new group costs a rendezvous."""
    return dist.new_group(list(ranks))
