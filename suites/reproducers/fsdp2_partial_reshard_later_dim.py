"""Resharding to a smaller mesh after the forward pass breaks a weight sharded on dimension 1."""

from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch_ranks import raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    layer = torch.nn.Linear(4, 2, bias=False)
    mesh = init_device_mesh("cpu", (4,))
    fully_shard(layer, mesh=mesh, reshard_after_forward=2, shard_placement_fn=lambda _: Shard(1))
    return raises("a training pass", lambda: layer(torch.ones(1, 4)).sum().backward())


if __name__ == "__main__":
    run(bug_shows, world_size=4)
