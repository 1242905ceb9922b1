"""torch cannot consolidate safetensors shards that hold an integer tensor, as batch norm's do."""

from pathlib import Path
from typing import Any

from verdict import conclude, raises

import torch
from torch.distributed import checkpoint

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    dcp: Any = checkpoint
    writer = dcp.HuggingFaceStorageWriter(
        str(folder / "model"), save_distributed=True, enable_consolidation=True
    )
    state = torch.nn.BatchNorm1d(2).state_dict()
    return raises(
        lambda: dcp.save(state, storage_writer=writer),
        "finfo.. requires a floating point input type",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
