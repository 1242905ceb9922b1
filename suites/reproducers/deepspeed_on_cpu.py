"""Starts the CPU ranks of a DeepSpeed reproducer, and builds its engine."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

Reproducer = Callable[[int], bool]

FP16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
LOAD_UNIVERSAL = {"load_universal": True}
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
    }
    if "zero_optimization" in config:
        config["zero_optimization"].setdefault("reduce_bucket_size", 1000)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=defaults | config)[0]


def make_universal(engine: Any, folder: str) -> None:
    """Saves, and converts the checkpoint to one with the tag "universal"."""
    from deepspeed.checkpoint import ds_to_universal

    engine.save_checkpoint(folder, "saved")
    if dist.get_rank() == 0:
        folders = [f"--input_folder={folder}/saved", f"--output_folder={folder}/universal"]
        sys.argv[1:] = [*folders, "--inject_missing_state"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()


def through_universal(saving: Any, loading: Any) -> None:
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        make_universal(saving, folders[0])
        loading.load_checkpoint(folders[0], "universal")
        dist.barrier()


def train_step(engine: Any) -> None:
    engine.backward(engine(torch.ones(4)).sum())
    engine.step()


def differs(what: str, expected: float, actual: float) -> bool:
    print(f"rank {dist.get_rank()}: {what}: expected {expected:g}, actual {actual:g}")
    return not abs(actual - expected) <= 0.02 * abs(expected) + 1e-6


def raises(action: Callable[[], object], kind: type[Exception], text: str) -> bool:
    try:
        action()
    except kind as error:
        if text not in str(error):
            raise
        print(f"expected no error, actual {kind.__name__}: {' '.join(str(error).split())[:120]}")
        return True
    print("expected no error, actual none")
    return False


def _rank(rank: int, world_size: int, function: Reproducer, folder: Path) -> None:
    import deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    if function(rank):
        (folder / "bug").touch()
    dist.barrier()


def run(function: Reproducer, world_size: int) -> None:
    """Exits 1 if `function(rank)` says on any rank that the bug shows."""
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
    # Spares the build of an optional shared-memory all-reduce.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    with tempfile.TemporaryDirectory() as name:
        arguments = (world_size, function, Path(name))
        torch.multiprocessing.start_processes(_rank, arguments, world_size, start_method="fork")
        sys.exit(int((Path(name) / "bug").exists()))
