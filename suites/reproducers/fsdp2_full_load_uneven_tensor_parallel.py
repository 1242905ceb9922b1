"""A full state dict does not load into a layer that tensor parallelism and FSDP2 cut unevenly."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
    layer, whole = torch.nn.Linear(1, 6), torch.nn.Linear(1, 6).state_dict()
    parallelize_module(layer, mesh["tp"], ColwiseParallel())
    fully_shard(layer, mesh=mesh["shard"])
    options = StateDictOptions(full_state_dict=True)
    return raises(
        lambda: set_model_state_dict(layer, whole, options=options),
        "AssertionError",
        inside="_shard_tensor",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
