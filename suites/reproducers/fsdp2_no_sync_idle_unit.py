"""Accumulating in fp32 without syncing crashes if a unit of FSDP2 has never run."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch_ranks import WithSpareLayer, raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    mesh = init_device_mesh("cpu", (1,))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model: Any = WithSpareLayer()
    for module in (model.spare, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.set_requires_gradient_sync(False)
    return raises("a backward pass", model(torch.ones(1, 4)).sum().backward)


if __name__ == "__main__":
    run(bug_shows, world_size=1)
