"""FSDP2 loses a gradient of a unit that runs in two reentrant checkpoint segments."""

from pathlib import Path
from typing import Any

from verdict import conclude

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torch_ranks import TwoLayers, differs, run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (1,))
    model: Any = TwoLayers(reentrant=True)
    for module in (model.layers[0], model):
        fully_shard(module, mesh=mesh)
    shard = model.layers[0].weight
    model(1.0, [0, 0]).backward()
    return differs("the gradient of w*w", shard.grad.full_tensor(), torch.tensor([[2.0]]))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
