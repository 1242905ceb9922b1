"""Fabric's FSDPStrategy saves a scheduler and a loss scaler, and restores neither. Needs a GPU."""

from pathlib import Path
from typing import Any

from verdict import conclude

import torch
from lightning.fabric import Fabric

from launching import join_group, on_ranks


def training_state(fabric: Fabric) -> dict[str, Any]:
    model = fabric.setup_module(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    return {
        "model": model,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, step_size=5),
        "scaler": torch.amp.GradScaler(),
    }


def bug_shows(rank: int, world_size: int, folder: Path) -> bool:
    join_group("nccl", rank, world_size, folder)
    fabric = Fabric(accelerator="cuda", devices=1, strategy="fsdp")
    fabric.launch()

    trained = training_state(fabric)
    trained["scheduler"].last_epoch = 1
    trained["scaler"] = torch.amp.GradScaler(init_scale=4)
    fabric.save(f"{folder}/checkpoint", trained)

    resumed = training_state(fabric)
    scheduler, scaler = resumed["scheduler"], resumed["scaler"]
    fabric.load(f"{folder}/checkpoint", resumed)
    loaded = scheduler.last_epoch, scaler.get_scale()
    print(f"the scheduler's position and the scale after loading: expected (1, 4.0), got {loaded}")
    return loaded != (1, 4)


if __name__ == "__main__":
    conclude(on_ranks(bug_shows, world_size=1))
