"""ZeroRedundancyOptimizer loads a scalar parameter's moments onto the CPU. Needs a GPU."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    scalar = torch.ones((), device="cuda", requires_grad=True)
    optimizer = ZeroRedundancyOptimizer([scalar], torch.optim.Adam)
    scalar.backward()
    optimizer.step()
    optimizer.consolidate_state_dict()
    optimizer.load_state_dict(optimizer.state_dict())
    return raises(optimizer.step, "Expected all tensors to be on the same device")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
