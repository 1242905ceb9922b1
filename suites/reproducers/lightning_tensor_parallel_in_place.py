"""The output of a layer under torch's ColwiseParallel cannot be changed in place."""

from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch_ranks import raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (2,))
    layer = parallelize_module(torch.nn.Linear(4, 4), mesh, ColwiseParallel())
    return raises("a forward pass", lambda: layer(torch.ones(1, 4)).relu_())


if __name__ == "__main__":
    run(bug_shows, world_size=2)
