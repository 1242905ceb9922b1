"""Starts the CPU ranks of a reproducer for one of torch's own engines."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from launching import join_group, on_ranks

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


def differs(what: str, actual: Tensor, expected: Tensor) -> bool:
    print(f"{what}: expected {expected.flatten().tolist()}, got {actual.flatten().tolist()}")
    return not torch.allclose(actual, expected)


def _rank(rank: int, world_size: int, folder: Path, function: Reproducer) -> bool:
    join_group("gloo", rank, world_size, folder)
    return function(rank, folder)


def run(function: Reproducer, world_size: int) -> bool:
    """Whether `function(rank, shared_folder)` says on any rank that the bug shows."""
    return on_ranks(_rank, world_size, function)
