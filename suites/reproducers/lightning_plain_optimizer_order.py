"""ModelParallelStrategy misnames a plain optimizer's state unless it holds all weights in order."""

from pathlib import Path
from typing import Any

from verdict import conclude

import torch
from lightning.fabric.strategies.model_parallel import _rekey_optimizer_state_if_needed

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    layer = torch.nn.Linear(1, 1)
    layer.weight.requires_grad_(False)
    optimizer = torch.optim.Adam([layer.bias])
    layer(torch.ones(1)).backward()
    optimizer.step()
    # What Fabric.load does to a full checkpoint's optimizer.
    state: Any = _rekey_optimizer_state_if_needed(optimizer.state_dict(), layer)["state"]
    print(f"expected the state of ['bias'], got that of {list(state)}")
    return list(state) != ["bias"]


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
