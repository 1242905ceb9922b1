"""Starts the ranks of a ColossalAI reproducer: on GPUs if there are enough, else on the CPU."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import Mock

import torch

from launching import join_group, on_ranks

Reproducer = Callable[[int, int], bool]


class Boosted(NamedTuple):
    booster: Any
    model: Any
    optimizer: Any


def resume(trained: Boosted, fresh: Boosted) -> None:
    """On one rank, saves `trained` and loads it into `fresh`."""
    with tempfile.TemporaryDirectory() as folder:
        trained.booster.save_model(trained.model, f"{folder}/model.pt")
        trained.booster.save_optimizer(trained.optimizer, f"{folder}/optimizer.pt")
        fresh.booster.load_model(fresh.model, f"{folder}/model.pt")
        fresh.booster.load_optimizer(fresh.optimizer, f"{folder}/optimizer.pt")


def use_cpu_as_accelerator() -> None:
    from colossalai.accelerator import CpuAccelerator, set_accelerator

    cpu = CpuAccelerator()
    cpu._name = "cuda"
    cpu.synchronize = cpu.empty_cache = cpu.set_device = cpu.Stream = cpu.current_stream = Mock()
    cpu.stream = contextlib.nullcontext
    cpu.current_device = lambda: 0
    cpu.device_count = lambda: 1
    set_accelerator(cpu)
    torch.Tensor.record_stream = Mock()  # type: ignore[method-assign]


def _rank(rank: int, world_size: int, folder: Path, function: Reproducer) -> bool:
    on_gpus = torch.cuda.device_count() >= world_size
    if on_gpus:
        torch.cuda.set_device(rank)
    else:
        use_cpu_as_accelerator()
    os.environ["LOCAL_RANK"] = str(rank)
    join_group("nccl" if on_gpus else "gloo", rank, world_size, folder)
    return function(rank, world_size)


def run(function: Reproducer, world_size: int) -> bool:
    """Whether `function(rank, world_size)` says on any rank that the bug shows."""
    return on_ranks(_rank, world_size, function)
