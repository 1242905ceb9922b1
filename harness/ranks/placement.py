"""Where a call's ranks run: on which node and GPU, and the variables that tell them so."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata

from packaging.version import Version

from harness import notes
from harness.ranks.devices import device_variables, leasable_devices
from harness.ranks.errors import NodesParted
from harness.ranks.leases import lease
from harness.ranks.nodes import nodes
from harness.ranks.ports import LOOPBACK
from harness.ranks.process_group import FIRST_NODE, LOOPBACK_VARIABLES, sharing_variables

#: So that NCCL keeps a record of its collectives for a hang, as it does unasked from torch 2.7 on.
#: Later releases warn of this name.
_RECORDER_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"


@dataclass(frozen=True)
class Placement:
    world_size: int
    backend: str
    ranks: range  # this node's
    devices: tuple[str, ...] = ()  # one for each of them, as CUDA_VISIBLE_DEVICES names it
    shares_devices: bool = False
    is_bare: bool = False  # see `run_on_bare_ranks`

    def variables(self, rank: int, port: int) -> dict[str, str]:
        local_rank = self.ranks.index(rank)
        variables = {"OMP_NUM_THREADS": "1", **device_variables(self.backend, len(self.ranks))}
        if nodes.first_address == LOOPBACK:
            variables |= LOOPBACK_VARIABLES
        if nodes.count > 1:
            variables[FIRST_NODE] = nodes.first_address
        if nodes.count > 1 and self.backend == "emulated":  # each node's are its own
            variables["NCCL_HOSTID"] = f"shardcheck-node-{nodes.index}"
        if self.backend == "nccl" and _RECORDER_SIZE not in os.environ and _records_if_asked():
            variables[_RECORDER_SIZE] = "2000"
        if self.is_bare:
            return variables | self._all_devices()
        variables |= {
            "RANK": str(rank),
            "LOCAL_RANK": str(local_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(len(self.ranks)),
            "MASTER_ADDR": nodes.first_address,
            "MASTER_PORT": str(port),
        }
        if self.shares_devices:
            # Engines take LOCAL_RANK for the number of their GPU.
            variables |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", **sharing_variables(rank)}
            variables["CUDA_VISIBLE_DEVICES"] = self.devices[local_rank]
        elif self.devices:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.devices)
        return variables

    def _all_devices(self) -> dict[str, str]:
        """The leased ones first. Tests skip, or size their meshes, by how many there are."""
        if not self.devices:
            return {}
        names = dict.fromkeys([*self.devices, *leasable_devices(self.backend).values()])
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


@functools.cache
def _records_if_asked() -> bool:
    return Version(metadata.version("torch")) < Version("2.7")


@contextmanager
def placed(
    world_size: int, backend: str, warm_on: Iterable[tuple[str, ...]] = ()
) -> Iterator[Placement]:
    """Holds the GPUs for one call, if possible those of ranks that are ``warm_on`` them."""
    by_node, names = nodes.share_out(world_size), leasable_devices(backend)
    ranks = by_node[nodes.index]
    pools = _pools_of_all_nodes((world_size, backend, bool(names)), sorted(names))
    if not names:
        yield Placement(world_size, backend, ranks)
        return
    identities = {name: identity for identity, name in names.items()}
    wishes = [[identities.get(name, "") for name in dict.fromkeys(warm)] for warm in warm_on]
    takers = {
        pool: [rank for node in users for rank in by_node[node]] for pool, users in pools.items()
    }
    with ExitStack() as held:
        # In one order everywhere, or two runs could each hold a pool that the other waits for.
        for pool, users in sorted(pools.items()):
            leased: tuple[str, ...] = ()
            if nodes.index == users[0] and takers[pool]:
                count = min(len(takers[pool]), len(pool))
                leased = held.enter_context(lease(list(names), count, wishes))
            leased = nodes.gather(leased)[users[0]]
            if nodes.index in users:
                identity_of = dict(zip(takers[pool], itertools.cycle(leased)))
                devices = tuple(names[identity_of[rank]] for rank in ranks)
        shares = any(len(pool) < len(takers[pool]) for pool in pools)
        if shares:
            notes.add("shared_gpus", "")
        yield Placement(world_size, backend, ranks, devices, shares)


def _pools_of_all_nodes(plan: object, own: list[str]) -> dict[tuple[str, ...], list[int]]:
    """The nodes that see each set of devices. Two on one machine must lease them together."""
    plans, seen = zip(*nodes.gather((plan, tuple(own))), strict=True)
    if len(set(plans)) > 1:
        raise NodesParted(f"the nodes differ in (ranks, backend, having GPUs): {plans}")
    pools = {pool: [node for node, its in enumerate(seen) if its == pool] for pool in seen}
    if sum(map(len, pools)) > len(set().union(*pools)):
        raise NodesParted("nodes on one machine must see the same GPUs, or none in common")
    return pools
