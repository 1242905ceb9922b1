"""Resharding to a smaller mesh after the forward pass breaks a weight sharded on dimension 1."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    layer = torch.nn.Linear(4, 2, bias=False)
    mesh = init_device_mesh("cpu", (4,))
    fully_shard(layer, mesh=mesh, reshard_after_forward=2, shard_placement_fn=lambda _: Shard(1))
    return raises(
        lambda: layer(torch.ones(1, 4)).sum().backward(),
        "IndexError",
        inside="foreach_all_gather_copy_out",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
