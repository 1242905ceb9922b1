"""torch cannot consolidate safetensors shards that hold an integer tensor, as batch norm's do."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint
from torch_ranks import raises, run


def bug_shows(rank: int, folder: Path) -> bool:
    dcp: Any = checkpoint
    writer = dcp.HuggingFaceStorageWriter(
        str(folder / "model"), save_distributed=True, enable_consolidation=True
    )
    state = torch.nn.BatchNorm1d(2).state_dict()
    return raises("a save", lambda: dcp.save(state, storage_writer=writer))


if __name__ == "__main__":
    run(bug_shows, world_size=1)
