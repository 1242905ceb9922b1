"""On a mesh of two dimensions, DTensor cannot differentiate a conversion to the same layout."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh, layout = init_device_mesh("cpu", (1, 1)), [Replicate(), Replicate()]
    tensor = DTensor.from_local(torch.ones((), requires_grad=True), mesh, layout)
    return raises(tensor.redistribute(mesh, layout).to_local().backward, "redistribute failed")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
