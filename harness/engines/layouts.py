"""The registry of layouts, through which both `check` and `compare` read a live model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from harness.engines.colossalai import layouts as colossalai_layouts
from harness.engines.deepspeed import layouts as deepspeed_layouts
from harness.engines.layout_protocol import (
    NO_OPTIMIZER,
    Chunks,
    Layout,
    LiveModel,
    Unreadable,
    is_instance,
    modules_in,
)
from harness.engines.megatron import layouts as megatron_layouts
from harness.engines.torch import layouts as torch_layouts
from harness.engines.torch import pipelining as torch_pipelining

__all__ = ["LAYOUTS", "Layout", "Unreadable", "is_instance", "layout_of", "modules_in"]

# The first that recognises a model reads it. Torch's come last, as other libraries build on them.
LAYOUTS: list[Callable[[LiveModel], Layout | None]] = [
    deepspeed_layouts.zero,
    megatron_layouts.chunks,
    colossalai_layouts.gemini,
    colossalai_layouts.hybrid,
    colossalai_layouts.zero,
    colossalai_layouts.legacy,
    torch_layouts.flat_parameters,
    torch_layouts.dtensors,
    torch_layouts.zero_redundancy,
]

# Each is given all the modules of the process, and returns the models that its library has cut
# into chunks. `compare` asks when it meets a new module, and the answer is the `root` from then on.
CHUNK_FINDERS: list[Callable[[Sequence[nn.Module]], list[Chunks]]] = [
    megatron_layouts.virtual_stages,
    torch_pipelining.pipelines,
]


def layout_of(
    root: nn.Module,
    optimizer: Any = None,
    *,
    scaler: torch.amp.GradScaler | None = None,
    plain: nn.Module | None = None,
    pipeline: tuple[int, ...] = (),
    pieces: Mapping[Any, Sequence[Any]] | None = None,
) -> Layout:
    """Tells how a model is spread over the ranks, or raises `Unreadable`.

    `root` is the model with all its wrappers. The keywords are for a driver, which knows what a
    live model does not show:

    - `scaler` is torch's loss scaler, if the loop has one.
    - `plain` holds this rank's parameters under the plain model's names, if `root` does not.
    - `pipeline` lists the stages' ranks under torch's pipelining, which leaves no mark on a module.
    - `pieces` says where the plain model's parameters lie in each of Megatron's.
    """
    model = LiveModel(
        root=root,
        optimizer=NO_OPTIMIZER if optimizer is None else optimizer,
        scaler=scaler,
        plain=plain,
        pipeline=root.pipeline if isinstance(root, Chunks) else pipeline,
        pieces=pieces,
    )
    for recognise in LAYOUTS:
        if layout := recognise(model):
            return layout
    return torch_layouts.replicated(model)
