"""Starts the CPU ranks of a reproducer for one of torch's own engines."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Reproducer = Callable[[int, Path], bool]


class WithSpareLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.used = nn.Linear(4, 4, bias=False)
        self.spare = nn.Linear(4, 4, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.used(features)


class TwoLayers(nn.Module):
    """Each multiplies by one weight, which starts at 1. A pass calls those that `route` names."""

    def __init__(self, reentrant: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2))
        for weight in self.parameters():
            nn.init.ones_(weight)
        self.reentrant = reentrant

    def forward(self, value: float, route: list[int]) -> Tensor:
        hidden = torch.full((1, 1), value, requires_grad=True)
        for layer in (self.layers[index] for index in route):
            reentrant = self.reentrant
            hidden = checkpoint(layer, hidden, use_reentrant=True) if reentrant else layer(hidden)
        return hidden.sum()


def raises(what: str, action: Callable[[], object]) -> bool:
    try:
        action()
    except BaseException as error:  # torch's CheckpointException is no Exception
        last_line = str(error).rstrip().rpartition("\n")[2]
        print(f"expected {what}, got {type(error).__name__}: {last_line}")
        return True
    print(f"expected {what}, and got it")
    return False


def differs(what: str, actual: Tensor, expected: Tensor) -> bool:
    print(f"{what}: expected {expected.flatten().tolist()}, got {actual.flatten().tolist()}")
    return not torch.allclose(actual, expected)


def _rank(rank: int, world_size: int, function: Reproducer, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    if function(rank, folder):
        (folder / "bug").touch()
    dist.barrier()
    dist.destroy_process_group()


def run(function: Reproducer, world_size: int) -> None:
    """Exits 1 if `function(rank, shared_folder)` says on any rank that the bug shows."""
    with tempfile.TemporaryDirectory() as name:
        arguments = (world_size, function, Path(name))
        # Forking saves each rank its import of torch, and nothing here touches CUDA.
        torch.multiprocessing.start_processes(_rank, arguments, world_size, start_method="fork")
        sys.exit(int((Path(name) / "bug").exists()))
