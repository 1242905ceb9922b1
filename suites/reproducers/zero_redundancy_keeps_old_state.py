"""ZeroRedundancyOptimizer keeps its own state for a parameter that a checkpoint has none for."""

from pathlib import Path

from verdict import conclude

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    layer = torch.nn.Linear(1, 1)
    optimizer = ZeroRedundancyOptimizer(list(layer.parameters()), torch.optim.Adam)
    optimizer.consolidate_state_dict()
    before_any_step = optimizer.state_dict()
    layer(torch.ones(1)).backward()
    optimizer.step()
    optimizer.load_state_dict(before_any_step)
    print(f"expected no state, as in torch's Adam, got that of {len(optimizer.optim.state)}")
    return bool(optimizer.optim.state)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
