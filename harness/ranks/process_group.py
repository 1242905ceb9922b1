"""Joins a rank to the default process group and picks its device."""

from __future__ import annotations

import os
import socket
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from harness.ranks.config import settings
from harness.ranks.devices import choose_backend
from harness.ranks.ports import LOOPBACK

if TYPE_CHECKING:
    import torch

_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class DistEnv:
    """A rank's place in a live process group."""

    rank: int
    world_size: int
    device: torch.device
    backend: str


def launch(
    rank: int, world_size: int, port: int, host: str = "localhost", backend: str | None = None
) -> DistEnv:
    """Join the default process group: NCCL on a GPU of this rank's own, or gloo on the CPU."""
    import torch
    import torch.distributed as dist

    local = host in ("localhost", LOOPBACK)
    local_rank = rank if local else int(os.environ.get("LOCAL_RANK", rank))
    wanted = backend or settings.backend
    gpus = torch.cuda.device_count() if wanted != "gloo" and dist.is_nccl_available() else 0
    backend = choose_backend(wanted, world_size if local else local_rank + 1, gpus)

    device = torch.device("cpu")
    if backend == "nccl":
        # Not passed as device_id: that makes every new_group split the default communicator,
        # which hangs engines that create a group on its members only.
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)

    # Under torchrun the agent already serves the store on this port.
    if local and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        os.environ.update(LOOPBACK_VARIABLES)
        store = _loopback_store(rank, world_size, port)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    else:
        address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        dist.init_process_group(backend, init_method=address, rank=rank, world_size=world_size)
    return DistEnv(rank, world_size, device, backend)


def _loopback_store(rank: int, world_size: int, port: int) -> torch.distributed.Store:
    from torch.distributed import TCPStore

    listening_fd = None
    if rank == 0:
        # Left to itself, torch listens on every interface.
        listening_fd = socket.create_server((LOOPBACK, port)).detach()
    else:
        _wait_for_listener(port)
    return TCPStore(
        LOOPBACK,
        port,
        world_size,
        is_master=rank == 0,
        timeout=_RENDEZVOUS_TIMEOUT,
        multi_tenant=True,
        master_listen_fd=listening_fd,
    )


def _wait_for_listener(port: int) -> None:
    """Spare the first connection torch's own retry, which sleeps for up to a second."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.002)
