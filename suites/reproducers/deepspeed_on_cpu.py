"""Starts the CPU ranks of a DeepSpeed reproducer, and builds its engine."""

import contextlib
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from launching import join_group, on_ranks

Reproducer = Callable[[int], bool]

FP16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
LOAD_UNIVERSAL = {"load_universal": True}
OFFLOAD = {"stage": 2, "reduce_bucket_size": 1000, "offload_optimizer": {"device": "cpu"}}
FP16_AUTOCAST = {"enabled": True, "dtype": "float16"}


def layer() -> nn.Linear:
    """Four weights of one. Under `layer(x).sum()` their gradient is x."""
    linear = nn.Linear(4, 1, bias=False)
    nn.init.ones_(linear.weight)
    return linear


def engine_for(model: nn.Module, optimizer: Any = None, **config: Any) -> Any:
    """By default plain SGD at a rate of one, so a step moves each weight by its gradient."""
    import deepspeed

    defaults = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 1000,  # the pipelines of old releases fail without it
    }
    if "zero_optimization" in config:
        config["zero_optimization"].setdefault("reduce_bucket_size", 1000)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=defaults | config)[0]


def muon_step(gradients: list[torch.Tensor], stage: int, **config: Any) -> torch.Tensor:
    """The last step of DeepSpeed's Muon, uncompiled, over a square matrix with these gradients."""
    import deepspeed

    model = nn.Linear(len(gradients[0]), len(gradients[0]), bias=False)
    nn.init.zeros_(model.weight)
    defaults = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "optimizer": {"type": "Muon", "params": {"lr": 1.0, "momentum": 0.5, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    engine = deepspeed.initialize(model=model, config=defaults | config)[0]
    for gradient in gradients:
        before = model.weight.detach().clone()
        with torch.compiler.set_stance("force_eager"):
            engine.backward((engine(torch.eye(len(gradient)).to(before)).T * gradient).sum())
            engine.step()
    return model.weight.detach() - before


def make_universal(engine: Any, folder: str) -> None:
    """Saves, and converts the checkpoint to one with the tag "universal"."""
    from deepspeed.checkpoint import ds_to_universal

    engine.save_checkpoint(folder, "saved")
    if dist.get_rank() == 0:
        folders = [f"--input_folder={folder}/saved", f"--output_folder={folder}/universal"]
        sys.argv[1:] = [*folders, "--inject_missing_state"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    """Rank 0's, which stays until all ranks are done with it."""
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        yield folders[0]
        dist.barrier()


def through_universal(saving: Any, loading: Any) -> None:
    with shared_folder() as folder:
        make_universal(saving, folder)
        loading.load_checkpoint(folder, "universal")


def train_step(engine: Any) -> None:
    engine.backward(engine(torch.ones(4)).sum())
    engine.step()


def mean_of_3_and_1_differs(engine: Any, by_hand: bool = False) -> bool:
    """Steps a `layer` with two micro-batches. `by_hand` is for an engine that counts none."""
    for value in (3.0, 1.0):
        if by_hand:
            engine.set_gradient_accumulation_boundary(value == 1)
        engine.backward(engine(torch.full((4,), value)).sum() / (1 + by_hand))
        if value == 1 or not by_hand:
            engine.step()
    return differs("mean gradient", 2.0, 1 - engine.module.weight[0, 0].item())


def whole(weight: Any) -> float:
    """The first element of a weight that stage 3 may have partitioned."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(weight):
        return weight.flatten()[0].item()


def differs(what: str, expected: float, actual: float) -> bool:
    print(f"rank {dist.get_rank()}: {what}: expected {expected:g}, actual {actual:g}")
    return not abs(actual - expected) <= 0.02 * abs(expected) + 1e-6


def _rank(rank: int, world_size: int, folder: Path, function: Reproducer) -> bool:
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
    get_accelerator().supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]
    # Spares the build of an optional shared-memory all-reduce.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    join_group("gloo", rank, world_size, folder)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return function(rank)


def run(function: Reproducer, world_size: int) -> bool:
    """Whether `function(rank)` says on any rank that the bug shows."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    importlib.import_module("deepspeed")  # once, for all the ranks that are forked
    return on_ranks(_rank, world_size, function)
