"""Joins a rank to the default process group and picks its device."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from harness import emulated, notes
from harness.ranks.config import TIME_TO_DEBUG, settings
from harness.ranks.devices import choose_backend, device_variables, resolve_backend
from harness.ranks.loopback import stores_on_loopback
from harness.ranks.ports import LOOPBACK

if TYPE_CHECKING:
    import torch

_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}
#: Set on ranks that are spread over nodes, to the address that "localhost" then stands for.
FIRST_NODE = "SHARDCHECK_FIRST_NODE"


@dataclass(frozen=True)
class DistEnv:
    """A rank's place in a live process group."""

    rank: int
    world_size: int
    device: torch.device
    backend: str  # as torch knows it: nccl or gloo
    emulated: bool = False  # the GPU, and with it NCCL


def sharing_variables(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU, unless each believes that it has a host to itself."""
    disabled = dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"), "1")
    return {"NCCL_HOSTID": f"shardcheck-rank-{rank}", "NCCL_NET": "Socket", **disabled}


def launch(
    rank: int, world_size: int, port: int, host: str = "localhost", backend: str | None = None
) -> DistEnv:
    """Join the default process group: NCCL on a GPU, its own if there are enough, or gloo."""
    import torch
    import torch.distributed as dist

    if host in ("localhost", LOOPBACK):
        host = os.environ.get(FIRST_NODE, LOOPBACK)
    local = host == LOOPBACK
    local_rank, local_size = rank, world_size
    if not local or FIRST_NODE in os.environ:
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    wanted = backend or settings.backend
    if wanted == "emulated" and not emulated.is_on():
        os.environ.update(device_variables(wanted, local_size))
        emulated.switch_on()
    gpus = torch.cuda.device_count() if wanted != "gloo" and dist.is_nccl_available() else 0
    # Sharing must be every rank's choice, and ranks on unknown hosts cannot see each other's.
    may_share = local or FIRST_NODE in os.environ
    if wanted == "auto" and not gpus:
        resolve_backend()  # which stops where there is a GPU all the same
    chosen = choose_backend(wanted, min(local_size, gpus) if may_share else local_rank + 1, gpus)

    backend, device = "gloo", torch.device("cpu")
    if chosen != "gloo":
        backend = "nccl"
        if gpus < local_size and may_share:
            notes.add("shared_gpus", "")
            os.environ.update(sharing_variables(rank))
        # Not passed as device_id: that makes every new_group split the default communicator,
        # which hangs engines that create a group on its members only.
        device = torch.device("cuda", local_rank % gpus)
        torch.cuda.set_device(device)

    timeout = None if settings.debug_rank is None else timedelta(seconds=TIME_TO_DEBUG)
    # Under torchrun, other nodes may reach this one by another address.
    if local and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        os.environ.update(LOOPBACK_VARIABLES)
    address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    with stores_on_loopback():
        store, _, _ = next(dist.rendezvous(address, rank, world_size))
    # Not as init_method: a group that the test makes in its place would read this one's keys.
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return DistEnv(rank, world_size, device, backend, backend == "nccl" and emulated.is_on())


def shares_a_gpu(rank: int) -> bool:
    return sharing_variables(rank).items() <= os.environ.items()
