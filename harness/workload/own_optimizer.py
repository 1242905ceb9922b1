"""Which of the algorithms that the judge can replay a model's own optimizer is, if any."""

from typing import Any, NamedTuple

import torch

from harness.workload.optimizer import TORCH_OPTIMIZERS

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
        return OwnOptimizer(foreign=named.__name__)
    try:
        made = factory([torch.nn.Parameter(torch.zeros(2, 2))])
    except Exception:  # it wants the model, or named parameters
        return OwnOptimizer(foreign=getattr(named, "__name__", str(named)))
    name, settings = type(made).__name__, getattr(made, "defaults", {})
    variants = [variant for variant in VARIANTS if settings.get(variant)]
    if type(made) not in _KINDS or variants:
        return OwnOptimizer(foreign=" with ".join([name, *variants]))
    return OwnOptimizer("adamw" if settings.get("decoupled_weight_decay") else _KINDS[type(made)])
