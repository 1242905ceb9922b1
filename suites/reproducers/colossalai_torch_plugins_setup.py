"""What the reproducers of Booster's DDP and FSDP plugins share."""

import functools
from typing import Any

import torch
from torch import nn


def boost(plugin: Any, model: nn.Module, optimizer: Any, **options: Any) -> tuple[Any, Any, Any]:
    """The booster, and the model and the optimizer that it returns."""
    from colossalai.booster import Booster

    if not torch.cuda.is_available():
        vars(torch.cuda).update(current_device=lambda: torch.device("cpu"))
        vars(torch.cuda.amp).update(GradScaler=functools.partial(torch.amp.GradScaler, "cpu"))
    booster = Booster(plugin=plugin, **options)
    model, optimizer, *_ = booster.boost(model, optimizer)
    return booster, model, optimizer


def ddp_in_fp16() -> tuple[Any, Any, Any]:
    from colossalai.booster.plugin import TorchDDPPlugin

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    return boost(TorchDDPPlugin(), layer, optimizer, mixed_precision="fp16")
