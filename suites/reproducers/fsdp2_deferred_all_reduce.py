"""HSDP's deferred all-reduce loses the gradient of a unit that the last pass leaves out."""

from pathlib import Path
from typing import Any

from verdict import conclude

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torch_ranks import TwoLayers, run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model: Any = TwoLayers()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    for layer in (0, 1):
        model.set_requires_all_reduce(layer == 1)
        model(1.0, [layer]).backward()
    gradient = model.layers[0].weight.grad
    print(f"expected a gradient of 1 for the first layer, got {gradient}")
    return gradient is None


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
