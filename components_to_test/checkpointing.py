"""Activation checkpointing that leaves a module's class and parameter names alone."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpoint_activations(*modules: nn.Module) -> None:
    """Make each module recompute its forward pass during the backward pass."""
    for module in modules:
        # Unlike a closure, a partial of a bound method follows the module through a deepcopy.
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)
