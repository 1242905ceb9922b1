"""The optimizers and schedules of the recipes, and what they do to the weights between steps."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

RATES = {"adamw": 3e-3, "sgd": 0.05, "rmsprop": 1e-3, "nadam": 3e-3, "schedule-free": 3e-3}
SCHEDULES = ("constant", "cosine", "linear", "step")


class ScheduleFree(torch.optim.Optimizer):
    """AdamW in the form of Defazio et al., "The Road Less Scheduled" (2024).

    Gradient steps move a sequence `z`, and the model to evaluate is its running average. In
    training, the parameters lie between the two.
    """

    def __init__(self, params: Any, lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(step=0, z=weight.clone(), exp_avg_sq=torch.zeros_like(weight))
                state["step"] += 1
                state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2)
                spread = (state["exp_avg_sq"] / (1 - beta2 ** state["step"])).sqrt() + 1e-8
                change = -group["lr"] * (weight.grad / spread + group["weight_decay"] * weight)
                share = 1 / state["step"]
                weight.lerp_(state["z"], share).add_(change, alpha=1 - beta1 * (1 - share))
                state["z"].add_(change)

    @torch.no_grad()
    def switch(self, *, to_average: bool) -> None:
        for group in self.param_groups:
            beta1 = group["betas"][0]
            for weight in group["params"]:
                if state := self.state.get(weight):
                    weight.lerp_(state["z"], 1 - 1 / beta1 if to_average else 1 - beta1)


def trained(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)


def build_optimizer(model: nn.Module, args: argparse.Namespace) -> Any:
    # By name, as the first FSDP flattens every parameter.
    decayed, spared = [], []
    for name, weight in trained(model):
        if "bias" in name or "norm" in name:
            spared.append(weight)
        else:
            decayed.append(weight)
    groups: Any = [
        {"params": weights, "weight_decay": decay}
        for weights, decay in ((decayed, args.weight_decay), (spared, 0.0))
        if weights
    ]
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "adamw": (torch.optim.AdamW, {"betas": (0.9, 0.95)}),
        "sgd": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        "rmsprop": (torch.optim.RMSprop, {"momentum": 0.5}),
        "nadam": (torch.optim.NAdam, {}),
        "schedule-free": (ScheduleFree, {}),
    }
    kind, settings = kinds[args.optimizer]
    if args.engine == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(groups, kind, lr=RATES[args.optimizer], **settings)
    return kind(groups, lr=RATES[args.optimizer], **settings)


def build_schedule(optimizer: Any, args: argparse.Namespace) -> Any:
    if args.schedule == "step":
        return torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)

    def factor(step: int) -> float:
        if args.schedule == "constant":
            return 1.0
        if args.schedule == "linear":
            return 1 - step / args.steps
        return min((step + 1) / 3, 0.55 + 0.45 * math.cos(math.pi * step / args.steps))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def copies_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in trained(model)}


@torch.no_grad()
def assign(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, weight in trained(model):
        weight.copy_(weights[name])


@torch.no_grad()
def move_towards(copies: dict[str, Tensor], model: nn.Module, share: float) -> None:
    for name, weight in trained(model):
        copies[name].lerp_(weight, share)


@torch.no_grad()
def constrain(model: nn.Module, constraint: str) -> None:
    """Caps the norm of each unit's incoming weights, or gives each column the norm 1."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight.requires_grad:
            weight = module.weight
            if constraint == "max-norm":
                weight.mul_((0.55 / weight.norm(dim=1, keepdim=True).clamp(min=1e-6)).clamp(max=1))
            elif weight.shape[0] > 1:
                weight.div_(weight.square().sum(dim=0, keepdim=True).sqrt())
