"""With one rank to a shard group, FSDP2 applies a custom divide factor twice."""

from pathlib import Path
from typing import Any

from verdict import conclude

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torch_ranks import differs, run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model: Any = fully_shard(torch.nn.Linear(1, 1, bias=False), mesh=mesh)
    model.set_force_sum_reduction_for_comms(True)
    model.set_gradient_divide_factor(2)
    model(torch.ones(1, 1)).sum().backward()
    return differs("(1 + 1) / 2", model.weight.grad.full_tensor(), torch.ones(1, 1))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
