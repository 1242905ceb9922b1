"""FSDP2 cannot reduce the gradient of a layer whose tensor-parallel shard is empty."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("shard", "tp"))
    layer = torch.nn.Linear(2, 1, bias=False)
    parallelize_module(layer, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    fully_shard(layer, mesh=mesh["shard"])
    return raises(layer(torch.ones(1, 2)).sum().backward, "_chunk_cat expects non-empty tensor")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
