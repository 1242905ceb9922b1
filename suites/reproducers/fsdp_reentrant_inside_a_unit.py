"""FSDP frees a unit's weights after the first of its reentrant checkpoint segments."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from torch_ranks import TwoLayers, run


def bug_shows(rank: int, folder: Path) -> bool:
    model = FullyShardedDataParallel(TwoLayers(reentrant=True), device_id=torch.device("cpu"))
    return raises(
        model(1.0, [0, 1]).backward, "mat2 must be a matrix|out of bounds for storage of size 0"
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
