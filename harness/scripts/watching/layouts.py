"""Refuses the layouts that can be read, but that `compare` cannot judge."""

from typing import Any

from torch import nn

from harness.engines.layouts import Layout, layout_of


def readable_layout(root: nn.Module, optimizer: Any = None) -> Layout:
    """Returns a script's model's layout, or raises `Unreadable` with the reason."""
    return layout_of(root, optimizer)
