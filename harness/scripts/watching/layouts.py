"""Refuses the layouts that can be read, but that `compare` cannot judge."""

from typing import Any

from torch import nn

from harness.engines.layout_protocol import unreadable_parallelism
from harness.engines.layouts import Layout, Unreadable, layout_of
from harness.engines.torch.readers.dtensors import DTensorReader


def readable_layout(root: nn.Module, optimizer: Any = None) -> Layout:
    """Returns the layout of a script's model, or raises `Unreadable` with the reason."""
    layout = layout_of(root, optimizer)
    groups = layout.groups
    # Only a DTensor's gradient shows whether it is yet to be summed over the tensor-parallel ranks.
    if isinstance(layout.reader, DTensorReader):
        groups = groups._replace(tensor=())
    if groups.axes:
        raise unreadable_parallelism(layout.engine, groups)
    if layout.settings.get("pipeline"):
        # Even with one stage, DeepSpeed's pipeline renames the layers and runs the passes itself.
        raise Unreadable(f"a pipeline under {layout.engine} cannot be read")
    return layout
