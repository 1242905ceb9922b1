"""Fabric's FSDPStrategy saves a scheduler and a loss scaler, and restores neither. Needs a GPU."""

import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric


def training_state(fabric: Fabric) -> dict[str, Any]:
    model = fabric.setup_module(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    return {
        "model": model,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, step_size=5),
        "scaler": torch.amp.GradScaler(),
    }


def bug_shows(folder: str) -> bool:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
    fabric = Fabric(accelerator="cuda", devices=1, strategy="fsdp")
    fabric.launch()

    trained = training_state(fabric)
    trained["scheduler"].last_epoch = 1
    trained["scaler"] = torch.amp.GradScaler(init_scale=4)
    fabric.save(f"{folder}/checkpoint", trained)

    resumed = training_state(fabric)
    scheduler, scaler = resumed["scheduler"], resumed["scaler"]
    fabric.load(f"{folder}/checkpoint", resumed)
    dist.destroy_process_group()
    loaded = scheduler.last_epoch, scaler.get_scale()
    print(f"the scheduler's position and the scale after loading: expected (1, 4.0), got {loaded}")
    return loaded != (1, 4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(int(bug_shows(name)))
