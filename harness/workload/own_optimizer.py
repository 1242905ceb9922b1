"""The optimizer that a model's function returns: which algorithm it is, and training with it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.case import OWN
from harness.workload.optimizer import RATE, TORCH_OPTIMIZERS, OptimizerPlan
from harness.workload.out_of_memory import stop_if_out_of_memory
from harness.workload.user_files import described

# Switches that make another algorithm of Adam or SGD, where other settings only tune it.
VARIANTS = ("amsgrad", "nesterov", "maximize", "dampening")
_KINDS = {optimizer: kind for kind, optimizer in TORCH_OPTIMIZERS.items()}


class OwnOptimizer(NamedTuple):
    kind: str = "adamw"
    foreign: str = ""  # its name, if it is none of them


def identify(factory: Any) -> OwnOptimizer:
    """`factory` is a class, or whatever else makes an optimizer of parameters."""
    if factory is None:
        return OwnOptimizer()
    named = getattr(factory, "func", factory)  # of a partial
    if isinstance(named, type) and named not in _KINDS:
        return OwnOptimizer(OWN, named.__name__)
    try:
        made = factory([torch.nn.Parameter(torch.zeros(2, 2))])
    except Exception:  # it wants the model, or named parameters
        return OwnOptimizer(OWN, getattr(named, "__name__", str(named)))
    name, settings = type(made).__name__, getattr(made, "defaults", {})
    variants = [variant for variant in VARIANTS if settings.get(variant)]
    if type(made) not in _KINDS or variants:
        return OwnOptimizer(OWN, " with ".join([name, *variants]))
    return OwnOptimizer("adamw" if settings.get("decoupled_weight_decay") else _KINDS[type(made)])


def _made(factory: Any, parameters: list[Any]) -> torch.optim.Optimizer:
    rate = inspect.signature(factory).parameters.get("lr")
    return factory(parameters, **({"lr": RATE} if rate and rate.default is rate.empty else {}))


def training_fault(factory: Any, trainable: dict[str, nn.Parameter]) -> str:
    """Why it cannot train this model in plain torch, if so. This takes a step."""
    if factory is None:
        return "the model's function returns no optimizer"
    if not identify(factory).foreign:
        return ""
    try:
        optimizer = _made(factory, list(trainable.values()))
        if not isinstance(optimizer, torch.optim.Optimizer):
            return f"it makes a {type(optimizer).__name__}, which is no torch.optim.Optimizer"
        for parameter in trainable.values():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    except Exception as error:
        stop_if_out_of_memory(error, "stepping the model's optimizer")
        return f"given the parameters and then stepped, it raises {described(error)}"
    held = {tensor for group in optimizer.param_groups for tensor in group["params"]}
    left_out = [name for name, tensor in trainable.items() if tensor not in held]
    return f"it leaves out {left_out[0]}, which needs a gradient" if left_out else ""


@dataclass(frozen=True)
class OwnOptimizerPlan(OptimizerPlan):
    """Its settings are its own, and `lr` and `eps` mean nothing."""

    factory: Any
    shapes: tuple[torch.Size, ...]  # of the model's trainable parameters

    is_replayed = True

    @functools.cached_property
    def _example(self) -> torch.optim.Optimizer:
        tiny = ([min(size, 2) for size in shape] for shape in self.shapes)
        return _made(self.factory, [nn.Parameter(torch.zeros(shape)) for shape in tiny])

    @property
    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        return type(self._example)

    @property
    def construct(self) -> Callable[..., torch.optim.Optimizer]:
        return self._construct

    def _construct(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        # A user's function may sort the parameters into groups itself.
        alone = len(groups) == 1 and groups[0].keys() == {"params"} and groups[0]["params"]
        return _made(self.factory, alone or groups)

    @property
    def defaults(self) -> dict[str, Any]:
        return {}

    def settings(self, name: str, schedule_position: int | None = None) -> dict[str, Any]:
        usual = self._example.defaults if name in self.second_group else {}
        shares = {"lr": 0.5, "weight_decay": 0.0}
        return {key: share * usual[key] for key, share in shares.items() if usual.get(key)}
