"""What the reproducers of ColossalAI's ZeRO plugin share."""

from typing import Any

import torch
from torch import Tensor, nn

from colossalai_on_cpu import Boosted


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
