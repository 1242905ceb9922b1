"""On a mesh of two dimensions, DTensor cannot differentiate a conversion to the same layout."""

from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch_ranks import raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh, layout = init_device_mesh("cpu", (1, 1)), [Replicate(), Replicate()]
    tensor = DTensor.from_local(torch.ones((), requires_grad=True), mesh, layout)
    return raises("a backward pass", tensor.redistribute(mesh, layout).to_local().backward)


if __name__ == "__main__":
    run(bug_shows, world_size=1)
