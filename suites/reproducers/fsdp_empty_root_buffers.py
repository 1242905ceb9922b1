"""FSDP casts buffers back to fp32 if its root has no parameters of its own."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    half = torch.bfloat16
    model = FullyShardedDataParallel(
        nn.Sequential(nn.BatchNorm2d(2)),
        auto_wrap_policy=ModuleWrapPolicy([nn.BatchNorm2d]),
        mixed_precision=MixedPrecision(half, half, half, _module_classes_to_ignore=()),
        device_id=torch.device("cpu"),
    )
    return raises(
        lambda: model(torch.randn(3, 2, 2, 2)),
        "expected scalar type .* but found Float",
        inside="batch_norm",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
