"""Accumulating in fp32 without syncing crashes if the unsynced passes leave a parameter out."""

from pathlib import Path
from typing import Any

from verdict import conclude, raises

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torch_ranks import WithSpareLayer, run


def accumulate(spare_is_a_unit: bool) -> None:
    mesh = init_device_mesh("cpu", (1,))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model: Any = WithSpareLayer()
    if spare_is_a_unit:
        fully_shard(model.spare, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    model.set_requires_gradient_sync(False)
    model(torch.ones(1, 4)).sum().backward()
    model.set_requires_gradient_sync(True)
    model.forward = lambda features: model.spare(features)
    model(torch.ones(1, 4)).sum().backward()


def bug_shows(rank: int, folder: Path) -> bool:
    apart = raises(
        lambda: accumulate(spare_is_a_unit=True),
        "uniform gradient dtype|no attribute '_unsharded_param'",
    )
    return (
        raises(
            lambda: accumulate(spare_is_a_unit=False),
            "uniform gradient dtype|no attribute '_unsharded_param'",
        )
        or apart
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
