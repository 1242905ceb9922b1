"""The registry of layouts, through which both `check` and `compare` read a live model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from harness.engines.colossalai import layouts as colossalai_layouts
from harness.engines.deepspeed import layouts as deepspeed_layouts
from harness.engines.layout_protocol import Layout, LiveModel, Unreadable, is_instance, modules_in
from harness.engines.torch import layouts as torch_layouts

__all__ = ["LAYOUTS", "Layout", "Unreadable", "is_instance", "layout_of", "modules_in"]

# The first that recognises a model reads it. Torch's come last, as other libraries build on them.
LAYOUTS: list[Callable[[LiveModel], Layout | None]] = [
    deepspeed_layouts.engine,
    colossalai_layouts.gemini,
    colossalai_layouts.zero,
    torch_layouts.flat_parameters,
    torch_layouts.dtensors,
    torch_layouts.zero_redundancy,
]


def layout_of(
    root: nn.Module, optimizer: Any = None, *, scaler: torch.amp.GradScaler | None = None
) -> Layout:
    """Tells how a model is spread over the ranks. `root` is the model with all its wrappers.

    Raises `Unreadable` if a library keeps the model's state where no reader can reach it.
    """
    model = LiveModel(root, optimizer, scaler)
    for recognise in LAYOUTS:
        if layout := recognise(model):
            return layout
    return torch_layouts.replicated(model)
