"""DDP with a static graph fails an internal assertion if its first pass is under no_sync."""

from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    model = DistributedDataParallel(torch.nn.Linear(1, 1), static_graph=True)
    with model.no_sync():
        return raises("a backward pass", model(torch.ones(1, 1)).sum().backward)


if __name__ == "__main__":
    run(bug_shows, world_size=1)
