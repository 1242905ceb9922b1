"""The optimizer and schedule of a case, which an engine builds over its own parameters."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Every hyperparameter is exact in binary, so a kernel that holds it as a C float computes with
# the same number as torch. None is a default, so an engine that drops one shows it.
BETAS = (0.75, 0.9375)
MOMENTUM = 0.75
WEIGHT_DECAY = 2**-3
SCHEDULE_DECAY = 0.875

TORCH_OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}


@dataclass(frozen=True)
class OptimizerPlan:
    """Parameters are named as in the plain model, whatever the engine calls them."""

    kind: str  # "adamw" decouples weight decay; "adam" and "sgd" add it to the gradient
    lr: float
    eps: float
    scheduled: bool
    second_group: frozenset[str]  # trained at half the rate, without decay

    @property
    def defaults(self) -> dict[str, Any]:
        """The keyword arguments of the optimizer's constructor."""
        own = {"momentum": MOMENTUM} if self.kind == "sgd" else {"betas": BETAS, "eps": self.eps}
        return {"lr": self.lr, "weight_decay": WEIGHT_DECAY, **own}

    def settings(self, name: str, schedule_position: int = 0) -> dict[str, Any]:
        """The hyperparameters that one parameter must be trained with."""
        settings = self.defaults
        if name in self.second_group:
            settings |= {"lr": self.lr / 2, "weight_decay": 0.0}
        if self.scheduled:
            settings["lr"] *= SCHEDULE_DECAY**schedule_position
        return settings

    def group_names(self, names: Iterable[str]) -> list[list[str]]:
        """The names in each parameter group, in the order that the optimizer holds them."""
        groups: list[list[str]] = [[], []]
        for name in names:
            groups[name in self.second_group].append(name)
        return [group for group in groups if group]

    def groups(self, named_parameters: Iterable[tuple[str, Tensor]]) -> list[dict[str, Any]]:
        trainable = {name: tensor for name, tensor in named_parameters if tensor.requires_grad}
        return [
            {"params": [trainable[name] for name in names], **self.settings(names[0])}
            for names in self.group_names(trainable)
        ]

    def build(self, named_parameters: Iterable[tuple[str, Tensor]]) -> torch.optim.Optimizer:
        return TORCH_OPTIMIZERS[self.kind](self.groups(named_parameters), **self.defaults)

    def scheduler(
        self, optimizer: torch.optim.Optimizer
    ) -> torch.optim.lr_scheduler.LRScheduler | None:
        if not self.scheduled:
            return None
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, SCHEDULE_DECAY)
