"""Starts the ranks of a reproducer of a race between streams. Needs emulated GPUs.

A real GPU shows such a race only now and then. Run it as `python -m harness.emulated python FILE`.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from launching import join_group, on_ranks


def small_network() -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))


def features(dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.ones(2, 8, dtype=dtype, device="cuda")


def deepspeed_engine(model: nn.Module, zero: dict[str, Any], **config: Any) -> Any:
    """Trains with AdamW. `zero` is the config's `zero_optimization`."""
    import deepspeed

    config |= {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _racing_rank(
    rank: int, world_size: int, folder: Path, program: Callable[[], object], function: str
) -> bool:
    log = folder / f"races-{rank}"
    os.environ.update(SHARDCHECK_RACE_LOG=str(log), LOCAL_RANK=str(rank), RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.cuda.set_device(rank)
    join_group("nccl", rank, world_size, folder)
    program()
    torch.cuda.synchronize()
    for race in map(json.loads, log.read_text().splitlines() if log.exists() else []):
        accesses = (race["first"], race["second"], *race["related"])
        if any(access["function"] == function for access in accesses):
            first, second = ("{action} at {file}:{line}".format(**each) for each in accesses[:2])
            print(f"rank {rank}: expected no race, got one: {first}, and {second}")
            return True
    print(f"rank {rank}: expected no race in {function}, and got none")
    return False


def races_in(function: str, program: Callable[[], object], world_size: int = 2) -> bool:
    """Whether the program, run on each rank, has a race with an access in that function."""
    if not os.environ.get("SHARDCHECK_EMULATED_GPUS") or os.environ.get("SHARDCHECK_RACES") == "0":
        raise RuntimeError("only emulated GPUs can tell: python -m harness.emulated python FILE")
    return on_ranks(_racing_rank, world_size, program, function)
