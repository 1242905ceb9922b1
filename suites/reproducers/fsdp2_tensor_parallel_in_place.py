"""The output of a tensor-parallel layer cannot be changed in place, as a plain layer's can."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(inplace=True))
    parallelize_module(model, init_device_mesh("cpu", (1,)), {"0": ColwiseParallel()})
    return raises(lambda: model(torch.ones(1, 2)), "_ToTorchTensor.* modified inplace")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
