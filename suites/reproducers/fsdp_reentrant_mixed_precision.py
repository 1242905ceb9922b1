"""Under mixed precision, FSDP loses a gradient of a unit in two reentrant checkpoint segments."""

from pathlib import Path
from typing import Any

from verdict import conclude

import torch
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from torch_ranks import TwoLayers, differs, run


def bug_shows(rank: int, folder: Path) -> bool:
    model = fsdp.FullyShardedDataParallel(
        TwoLayers(reentrant=True),
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, cast_forward_inputs=True),
        device_id=torch.device("cpu"),
    )
    model(1.0, [0, 0]).backward()
    shard: Any = next(model.parameters()).grad
    return rank == 0 and differs("the gradient of w*w", shard, torch.tensor([2.0]))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
