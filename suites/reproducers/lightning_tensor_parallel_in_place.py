"""The output of a layer under torch's ColwiseParallel cannot be changed in place."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (2,))
    layer = parallelize_module(torch.nn.Linear(4, 4), mesh, ColwiseParallel())
    return raises(lambda: layer(torch.ones(1, 4)).relu_(), "_ToTorchTensor.* modified inplace")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
