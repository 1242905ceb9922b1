"""Builds the small Gemini job that the Gemini reproducers share, on a GPU or on the CPU."""

from typing import Any
from unittest.mock import Mock

import torch
from torch import nn


class DeviceName(str):
    """torch reads the string, and allocates on the CPU. Gemini reads `type`."""

    type = "cuda"


def boost(model: nn.Module, **plugin_arguments: Any) -> tuple[Any, Any]:
    """The model and its optimizer under Gemini, in bf16 and small sharded chunks unless told.

    Without a GPU, HybridAdam's compiled kernel cannot be loaded, and fp16 steps move no weight.
    bf16 steps do not use that kernel.
    """
    from colossalai.accelerator import get_accelerator
    from colossalai.booster import Booster
    from colossalai.booster.plugin import GeminiPlugin
    from colossalai.kernel.kernel_loader import CPUAdamLoader
    from colossalai.nn.optimizer import HybridAdam

    if get_accelerator().get_current_device() == torch.device("cpu"):
        device = DeviceName("cpu")
        get_accelerator().get_current_device = lambda: device
        CPUAdamLoader.load = Mock()
    defaults = {
        "precision": "bf16",
        "min_chunk_size_m": 2**-20,
        "search_range_m": 0,
        "hidden_dim": 2,
        "enable_async_reduce": False,  # it would pin memory
    }
    booster = Booster(plugin=GeminiPlugin(**defaults | plugin_arguments))
    model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters(), lr=0.1))
    optimizer.booster = booster  # the plugin destroys its process groups when it is collected
    return model, optimizer


def ones() -> nn.Linear:
    """Four weights, all 1."""
    layer = nn.Linear(4, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def backward(model: Any, optimizer: Any, gradient: float = 1.0) -> None:
    """A forward and backward pass that gives each weight of `ones` this gradient."""
    from colossalai.accelerator import get_accelerator

    features = torch.ones(1, 4, device=get_accelerator().get_current_device())
    optimizer.backward(model(features).float().sum() * gradient)


def first_gradient(optimizer: Any) -> float:
    """The gradient that the first step used for the first weight, from Adam's first moment."""
    moment = optimizer.state_dict(only_rank_0=False)["state"][0]["exp_avg"]
    return moment.flatten()[0].item() / (1 - optimizer.param_groups[0]["betas"][0])
