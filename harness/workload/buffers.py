"""Sets a module's buffers to values that were copied earlier."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


@torch.no_grad()
def load_buffers(module: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    """One that the module has made or resized since then stays as it is."""
    for name, buffer in module.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
