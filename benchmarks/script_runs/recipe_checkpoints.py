"""How the recipes save, rotate and load checkpoints. Each is a folder named `step-N`."""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass
class Training:
    model: nn.Module  # without DDP around it
    optimizer: Any
    schedule: Any
    scaler: Any
    copies: dict[str, dict[str, Tensor]]  # of the weights, for a moving average and for Lookahead


def checkpoints_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*"), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def save(training: Training, step: int, args: argparse.Namespace) -> None:
    folder = args.out / f"step-{step}"
    folder.mkdir(parents=True, exist_ok=True)
    if args.engine == "fsdp2":
        from torch.distributed import checkpoint

        checkpoint.save(_sharded_state(training), checkpoint_id=folder)
    if args.engine == "zero":
        training.optimizer.consolidate_state_dict()
    if not dist.is_initialized() or dist.get_rank() == 0:
        state = {"schedule": training.schedule.state_dict(), "scaler": training.scaler.state_dict()}
        if args.engine != "fsdp2":
            state |= {"optimizer": training.optimizer.state_dict(), "copies": training.copies}
            _save_weights(training.model, folder, args.safetensors)
        torch.save(state, folder / "state.pt")
        if args.keep:
            for old in checkpoints_in(args.out)[: -args.keep]:
                shutil.rmtree(old)
    if dist.is_initialized():
        dist.barrier()


def load(training: Training, folder: Path, args: argparse.Namespace) -> None:
    state = torch.load(folder / "state.pt")
    if args.engine == "fsdp2":
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import set_state_dict

        sharded = _sharded_state(training)
        checkpoint.load(sharded, checkpoint_id=folder)
        set_state_dict(
            training.model,
            training.optimizer,
            model_state_dict=sharded["model"],
            optim_state_dict=sharded["optimizer"],
        )
    else:
        _load_weights(training.model, folder, args.safetensors)
        training.optimizer.load_state_dict(state["optimizer"])
        training.copies = state["copies"]
    training.schedule.load_state_dict(state["schedule"])
    training.scaler.load_state_dict(state["scaler"])


def _sharded_state(training: Training) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = get_state_dict(training.model, training.optimizer)
    return {"model": model, "optimizer": optimizer, **training.copies}


def _save_weights(model: nn.Module, folder: Path, as_safetensors: bool) -> None:
    if as_safetensors:
        from safetensors.torch import save_model

        save_model(model, str(folder / "model.safetensors"))
    else:
        torch.save(model.state_dict(), folder / "model.pt")


def _load_weights(model: nn.Module, folder: Path, as_safetensors: bool) -> None:
    if as_safetensors:
        from safetensors.torch import load_model

        load_model(model, folder / "model.safetensors")
    else:
        model.load_state_dict(torch.load(folder / "model.pt"))
