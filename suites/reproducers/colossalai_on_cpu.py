"""Starts the ranks of a ColossalAI reproducer: on GPUs if there are enough, else on the CPU."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest.mock import Mock

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

Reproducer = Callable[[int, int], bool]

BUG_FILE_VARIABLE = "REPRODUCER_BUG_FILE"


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


def end_with_bug() -> NoReturn:
    """For a rank that cannot return, or whose peers wait for it: ends them all, with status 1."""
    sys.stdout.flush()
    Path(os.environ[BUG_FILE_VARIABLE]).touch()
    os._exit(1)


def raises(action: Callable[[], object], kind: type[Exception]) -> bool:
    try:
        action()
    except kind as error:
        print(f"expected no error, actual {error!r}")
        return True
    print("expected no error, actual none")
    return False


def _rank(rank: int, world_size: int, function: Reproducer, folder: Path) -> None:
    on_gpus = torch.cuda.device_count() >= world_size
    if on_gpus:
        torch.cuda.set_device(rank)
    else:
        use_cpu_as_accelerator()
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ[BUG_FILE_VARIABLE] = str(folder / "bug")
    backend = "nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)
    if function(rank, world_size):
        (folder / "bug").touch()
    dist.destroy_process_group()


def run(function: Reproducer, world_size: int) -> None:
    """Exits 1 if `function(rank, world_size)` says on any rank that the bug shows, 2 on a crash."""
    with tempfile.TemporaryDirectory() as name:
        try:
            torch.multiprocessing.spawn(_rank, (world_size, function, Path(name)), world_size)
        except ProcessException as error:
            if not (Path(name) / "bug").exists():
                print(error, file=sys.stderr)
                sys.exit(2)
        sys.exit(int((Path(name) / "bug").exists()))
