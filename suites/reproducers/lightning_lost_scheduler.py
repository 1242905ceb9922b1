"""Fabric's ModelParallelStrategy saves a scheduler, and does not restore it."""

from pathlib import Path
from typing import Any

from verdict import conclude

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed._composable.fsdp import fully_shard

from launching import join_group, on_ranks


def shard(model: torch.nn.Module, mesh: Any) -> torch.nn.Module:
    fully_shard(model, mesh=mesh["data_parallel"])
    return model


def training_state(fabric: Fabric) -> dict[str, Any]:
    model = fabric.setup_module(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5)
    return {"model": model, "optimizer": fabric.setup_optimizers(optimizer), "scheduler": scheduler}


def bug_shows(rank: int, world_size: int, folder: Path) -> bool:
    join_group("gloo", rank, world_size, folder)
    fabric = Fabric(accelerator="cpu", devices=1, strategy=ModelParallelStrategy(shard))
    fabric.launch()

    trained = training_state(fabric)
    fabric.backward(trained["model"](torch.ones(2)).sum())
    trained["optimizer"].step()
    trained["scheduler"].step()
    fabric.save(f"{folder}/checkpoint", trained)

    resumed = training_state(fabric)
    scheduler = resumed["scheduler"]
    fabric.load(f"{folder}/checkpoint", resumed)
    print(f"the scheduler's position after loading: expected 1, got {scheduler.last_epoch}")
    return scheduler.last_epoch != 1


if __name__ == "__main__":
    conclude(on_ranks(bug_shows, world_size=1))
