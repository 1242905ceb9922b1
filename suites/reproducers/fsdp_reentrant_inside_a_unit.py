"""FSDP frees a unit's weights after the first of its reentrant checkpoint segments."""

from pathlib import Path

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch_ranks import TwoLayers, raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    model = FullyShardedDataParallel(TwoLayers(reentrant=True), device_id=torch.device("cpu"))
    return raises("a backward pass", model(1.0, [0, 1]).backward)


if __name__ == "__main__":
    run(bug_shows, world_size=2)
