"""With FSDP's sharded state dicts, Accelerate resumes with an empty optimizer. Needs 2 GPUs."""

import os
from pathlib import Path
from typing import Any

from verdict import conclude

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin

from launching import join_group, on_ranks


def prepared() -> tuple[Any, Any, Any]:
    plugin = FullyShardedDataParallelPlugin(state_dict_type="SHARDED_STATE_DICT")
    accelerator = Accelerator(fsdp_plugin=plugin)
    model = accelerator.prepare(torch.nn.Linear(4, 4))
    return accelerator, model, accelerator.prepare(torch.optim.Adam(model.parameters()))


def bug_shows(rank: int, world_size: int, folder: Path) -> bool:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    join_group("nccl", rank, world_size, folder)
    accelerator, model, optimizer = prepared()
    accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
    optimizer.step()
    accelerator.save_state(f"{folder}/checkpoint")

    accelerator, _, resumed = prepared()
    accelerator.load_state(f"{folder}/checkpoint")
    saved, loaded = (sum(map(bool, each.state.values())) for each in (optimizer, resumed))
    print(f"tensors with moments after loading: expected {saved}, got {loaded}")
    return loaded != saved


if __name__ == "__main__":
    conclude(on_ranks(bug_shows, world_size=2))
