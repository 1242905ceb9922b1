"""The optimizer and schedule of a case, which an engine builds over its own parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

# Every hyperparameter is exact in binary, so a kernel that holds it as a C float computes with
# the same number as torch. None is a default, so an engine that drops one shows it.
RATE = 2**-7
BETAS = (0.75, 0.9375)
MOMENTUM = 0.75
WEIGHT_DECAY = 2**-3
SCHEDULE_DECAY = 0.875

TORCH_OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}

# The rate of a group, from its own and from the number of steps that the schedule has taken.
Schedule = Callable[[float, int], float]


class Momentum(NamedTuple):
    """A running mean of the gradients."""

    kept: float  # the share of the old mean in the new one
    dtype: torch.dtype


@dataclass(frozen=True)
class OptimizerPlan:
    """Parameters are named as in the plain model, whatever the engine calls them."""

    kind: str  # "adamw" decouples weight decay; "adam" and "sgd" add it to the gradient
    lr: float
    eps: float
    scheduled: bool
    second_group: frozenset[str]  # trained at half the rate, without decay
    schedule: Schedule | None = field(default=None, kw_only=True)  # in place of the steady decay

    # Its steps are held to a replay on whole tensors, and not to Adam or SGD slice by slice.
    is_replayed: ClassVar[bool] = False
    # The engine steps with other code than `build` makes.
    rounds_otherwise: ClassVar[bool] = False

    @property
    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        return TORCH_OPTIMIZERS[self.kind]

    @property
    def construct(self) -> Callable[..., torch.optim.Optimizer]:
        """Takes `groups` and `defaults`."""
        return self.optimizer_class

    @property
    def defaults(self) -> dict[str, Any]:
        """The keyword arguments of the optimizer's constructor."""
        own = {"momentum": MOMENTUM} if self.kind == "sgd" else {"betas": BETAS, "eps": self.eps}
        return {"lr": self.lr, "weight_decay": WEIGHT_DECAY, **own}

    def settings(self, name: str, schedule_position: int | None = None) -> dict[str, Any]:
        """The hyperparameters that one parameter must be trained with, or else built with."""
        settings = self.defaults
        if name in self.second_group:
            settings |= {"lr": self.lr / 2, "weight_decay": 0.0}
        if schedule_position is not None and self.schedule:
            settings["lr"] = self.schedule(settings["lr"], schedule_position)
        elif schedule_position is not None and self.scheduled:
            settings["lr"] *= SCHEDULE_DECAY**schedule_position
        return settings

    def momentum_of(self, name: str) -> Momentum | None:
        """Of a replayed optimizer: what shows a gradient that no optimizer is seen to get."""
        return None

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
        return self.construct(self.groups(named_parameters), **self.defaults)

    def scheduler(
        self, optimizer: torch.optim.Optimizer
    ) -> torch.optim.lr_scheduler.LRScheduler | None:
        if not self.scheduled:
            return None
        if (schedule := self.schedule) is None:
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, SCHEDULE_DECAY)

        def share_of(rate: float) -> Callable[[int], float]:
            return lambda position: schedule(rate, position) / rate

        shares = [share_of(group["lr"]) for group in optimizer.param_groups]
        return torch.optim.lr_scheduler.LambdaLR(optimizer, shares)
