"""Learns how a batch is spread over the device meshes, which the parameters do not show."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from harness.engines.layout_protocol import ranks_in
from harness.engines.torch.axes import observed
from harness.scripts.watching.patching import around, guarded
from harness.scripts.watching.start import watcher

Original = Callable[..., Any]

# Both `context_parallel` and `_context_parallel_shard` cut the inputs with it.
CUTTER = "_context_parallel_buffers"


def watch_context_parallelism(module: ModuleType) -> None:
    """FSDP and DDP treat those ranks as they treat data-parallel ones."""
    if not hasattr(module, CUTTER):
        return

    @around(module, CUTTER)
    def cut(original: Original, mesh: Any, *args: Any, **kwargs: Any) -> Any:
        observed.context = ranks_in(mesh.get_group())
        return original(mesh, *args, **kwargs)


def watch_activations(module: ModuleType) -> None:
    """They become DTensors through `from_local`, which torch.compile must find as it is."""
    note = guarded(observed.note_activation)

    @around(module._FromTorchTensor, "forward")
    def from_local(original: Original, context: Any, tensor: Any, *args: Any) -> Any:
        result = original(context, tensor, *args)
        # FSDP and DDP turn their parameters into DTensors in the same way.
        if watcher.is_in_a_call and not watcher.recorder.has_stepped and _is_activation(tensor):
            note(result.device_mesh, result.placements)
        return result


def _is_activation(tensor: Any) -> bool:
    source = tensor if tensor._base is None else tensor._base
    return not (source.is_leaf and source.requires_grad)
