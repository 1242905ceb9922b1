"""Recognises Megatron-Core's model chunks, under its DDP or its FSDP."""

import sys

from torch import nn

from harness.engines.layout_protocol import Layout, LiveModel, ranks_in, unreadable_parallelism
from harness.engines.megatron.readers import ChunksReader, FsdpReader
from harness.topology import Groups


def chunks(model: LiveModel) -> Layout | None:
    """With `model.pieces`, `model.root` is a ModuleList of this rank's wrapped chunks."""
    if not model.instances_of("megatron.core.transformer.module", "MegatronModule"):
        return None
    groups = _groups()
    if model.pieces is None:
        # Nothing says which part of which layer a rank holds, unless each holds all of them.
        if groups.axes:
            raise unreadable_parallelism("Megatron", groups)
        return None

    wrappers = list(model.root.children())
    networks = [_unwrapped(wrapper) for wrapper in wrappers]
    home = "megatron.core.distributed.fsdp.mcore_fsdp_adapter"
    is_fsdp = bool(model.instances_of(home, "FullyShardedDataParallel"))
    reader = FsdpReader if is_fsdp else ChunksReader
    return Layout(
        engine="Megatron-FSDP" if is_fsdp else "Megatron",
        settings={"engine": "megatron", "fsdp": is_fsdp},
        reader=reader(networks, wrappers, model.optimizer, model.pieces),
        groups=groups,
        wrapper=model.optimizer,
        shares_updates=True,
    )


def _unwrapped(module: nn.Module) -> nn.Module:
    """Each of Megatron's wrappers keeps what it wraps as `module`."""
    while (inner := module._modules.get("module")) is not None:
        module = inner
    return module


def _groups() -> Groups:
    state = sys.modules["megatron.core.parallel_state"]
    return Groups(
        context=ranks_in(state.get_context_parallel_group(check_initialized=False)),
        tensor=ranks_in(state.get_tensor_model_parallel_group(check_initialized=False)),
        pipeline=ranks_in(state.get_pipeline_model_parallel_group(check_initialized=False)),
        expert=ranks_in(state.get_expert_model_parallel_group(check_initialized=False)),
    )
