"""DDP with a static graph fails an internal assertion if its first pass is under no_sync."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.nn.parallel import DistributedDataParallel

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    model = DistributedDataParallel(torch.nn.Linear(1, 1), static_graph=True)
    with model.no_sync():
        return raises(
            model(torch.ones(1, 1)).sum().backward, "expect_autograd_hooks_ INTERNAL ASSERT FAILED"
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
