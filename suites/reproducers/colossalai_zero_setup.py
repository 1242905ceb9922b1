"""What the reproducers of ColossalAI's ZeRO plugin share."""

import tempfile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Boosted(NamedTuple):
    booster: Any
    model: Any
    optimizer: Any


def ones(features: int = 2) -> nn.Linear:
    """A layer whose summed output, for an input of ones, has a gradient of ones."""
    layer = nn.Linear(features, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def boost(model: nn.Module, lr: float = 1.0, **options: Any) -> Boosted:
    """The model under ZeRO, with plain SGD."""
    from colossalai.booster import Booster
    from colossalai.booster.plugin import LowLevelZeroPlugin

    booster = Booster(plugin=LowLevelZeroPlugin(**{"initial_scale": 4, **options}))
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), lr=lr))
    return Boosted(booster, model, optimizer)


def input_of(model: nn.Module) -> Tensor:
    return torch.ones_like(next(model.parameters()).data)


def train_step(model: nn.Module, optimizer: Any) -> None:
    optimizer.backward(model(input_of(model)).sum())
    optimizer.step()
    optimizer.zero_grad()


def resume(trained: Boosted, fresh: Boosted) -> None:
    """On one rank, saves `trained` and loads it into `fresh`."""
    with tempfile.TemporaryDirectory() as folder:
        trained.booster.save_model(trained.model, f"{folder}/model.pt")
        trained.booster.save_optimizer(trained.optimizer, f"{folder}/optimizer.pt")
        fresh.booster.load_model(fresh.model, f"{folder}/model.pt")
        fresh.booster.load_optimizer(fresh.optimizer, f"{folder}/optimizer.pt")
