"""Initial weights in which no tensor is a constant."""

import torch
from torch import nn


@torch.no_grad()
def perturb_weights(module: nn.Module) -> None:
    """Add noise from the global generator to every parameter.

    Norm weights start as ones and many biases as zeros. Those look the same after a shard is
    misplaced or a checkpoint is not loaded, and so would hide both.
    """
    for parameter in module.parameters():
        # Not randn, whose result is lazy under ColossalAI's LazyInitContext: adding that recurses.
        noise = torch.normal(0.0, 1.0, parameter.shape, device=parameter.device)
        parameter.add_(noise, alpha=0.1)
