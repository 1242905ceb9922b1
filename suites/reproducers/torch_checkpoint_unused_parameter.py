"""A distributed checkpoint cannot be loaded if some parameter was never stepped."""

from pathlib import Path
from typing import Any

from verdict import conclude, raises

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from torch_ranks import WithSpareLayer, run


def state_after(steps: int) -> dict[str, Any]:
    model = WithSpareLayer()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def bug_shows(rank: int, folder: Path) -> bool:
    save(state_after(steps=1), checkpoint_id=folder / "checkpoint")
    fresh = state_after(steps=0)
    return raises(
        lambda: load(fresh, checkpoint_id=folder / "checkpoint"),
        "Missing key in checkpoint state_dict: optimizer.state",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
