"""Recognises Megatron-Core's layers, under its own wrappers and optimizers or under torch's."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from harness.engines.layout_protocol import (
    Chunks,
    Layout,
    LiveModel,
    Unreadable,
    is_instance,
    name_with,
    ranks_in,
)
from harness.engines.megatron.description import (
    COLUMN_PARALLEL,
    EMBEDDING,
    MODULE,
    ROW_PARALLEL,
    description_of,
)
from harness.engines.megatron.plain_names import Piece, plain_rotary
from harness.engines.megatron.readers import (
    ChunksReader,
    FsdpReader,
    PiecesReader,
    links_of,
    shards_of,
)
from harness.topology import Groups

_LAYERS = [MODULE, EMBEDDING, *COLUMN_PARALLEL, *ROW_PARALLEL]
_DDP = "megatron.core.distributed.distributed_data_parallel", "DistributedDataParallel"
_FSDP = "megatron.core.distributed.fsdp.mcore_fsdp_adapter", "FullyShardedDataParallel"
# Settings of an optimizer that then steps other copies of the weights than those which it lists.
_UNREADABLE_SETTINGS = {
    "optimizer_cpu_offload": "CPU offload",
    "use_precision_aware_optimizer": "precision-aware optimizer",
}

# No model refers to its optimizer or to the other chunks of its rank, so the watcher adds them:
# the optimizers in the order in which they were built, and the chunks by the first of them.
known_optimizers = weakref.WeakKeyDictionary[Any, None]()
later_chunks = weakref.WeakKeyDictionary[nn.Module, Sequence[nn.Module]]()


def virtual_stages(live: Sequence[nn.Module]) -> list[Chunks]:
    return [Chunks([first, *later]) for first, later in later_chunks.items()]


def chunks(model: LiveModel) -> Layout | None:
    """`model.root` is one chunk in its wrappers, or `Chunks`."""
    if not any(model.instances_of(*layer) for layer in _LAYERS):
        return None
    fsdp_wrappers = model.instances_of(*_FSDP)
    if not fsdp_wrappers and _is_sharded_by_torch(model):
        return None
    roots = model.root.children() if isinstance(model.root, Chunks) else [model.root]
    networks = [unwrapped(root) for root in roots]
    wrappers = fsdp_wrappers or model.instances_of(*_DDP)
    if model.pieces is None:
        modules, pieces = _described(networks)
        optimizer = _optimizer_of(wrappers, pieces)
    else:
        modules, pieces, optimizer = plain_rotary(networks[0]), dict(model.pieces), model.optimizer

    groups = _groups(model)
    reader: PiecesReader
    if optimizer is not None:
        _require_readable(optimizer, wrappers)
        kind = FsdpReader if fsdp_wrappers else ChunksReader
        reader = kind(modules, pieces, optimizer, wrappers)
    elif fsdp_wrappers:
        raise Unreadable("Megatron-FSDP can be read only under one of Megatron's optimizers")
    elif wrappers or groups.axes or _has_other_shapes(pieces):
        reader = PiecesReader(modules, pieces, model.optimizer)
    else:
        return None  # nothing is split, so its layers are as any others
    return Layout(
        engine=name_with("Megatron-FSDP" if fsdp_wrappers else "Megatron", groups),
        settings={
            "engine": "megatron",
            "fsdp": bool(fsdp_wrappers),
            "distributed_optimizer": any(w.ddp_config.use_distributed_optimizer for w in wrappers),
            "tp": len(groups.tensor) or 1,
            "pp": len(groups.pipeline) or 1,
            "ep": len(groups.expert) or 1,
        },
        reader=reader,
        groups=groups,
        wrapper=optimizer,
        shares_updates=optimizer is not None,
    )


def unwrapped(module: nn.Module) -> nn.Module:
    """Each of Megatron's wrappers keeps what it wraps as `module`, and has nothing else."""
    while list(module._modules) == ["module"] and not module._parameters:
        module = next(module.children())
    return module


def _is_sharded_by_torch(model: LiveModel) -> bool:
    """Megatron's description of a DTensor would gather it."""
    if model.instances_of("torch.distributed.fsdp", "FullyShardedDataParallel"):
        return True
    if model.instances_of("torch.distributed.fsdp", "FSDPModule"):
        return True
    return any(is_instance(p, "torch.distributed.tensor", "DTensor") for p in model.parameters)


def _described(
    networks: Sequence[nn.Module],
) -> tuple[dict[str, nn.Module], dict[Any, Sequence[Piece]]]:
    """The modules by their paths on one rank, and the piece that each parameter is."""
    modules: dict[str, nn.Module] = {}
    pieces: dict[Any, Sequence[Piece]] = {}
    names: set[str] = set()
    for network in networks:
        description = description_of(network)
        modules |= {description.paths[path]: module for path, module in network.named_modules()}
        for local_name, parameter in network.named_parameters():
            name, region = description.parameters[local_name]
            if name in names:
                raise Unreadable(
                    f"two of Megatron's chunks on one rank both hold {name}: "
                    "compare it without virtual stages"
                )
            names.add(name)
            # Between its passes, Megatron-FSDP puts its masters in the place of the parameters.
            parameter = getattr(parameter, "orig_param", parameter)
            pieces[parameter] = [Piece(name, region, runs=(range(region.size),))]
    return modules, pieces


def _has_other_shapes(pieces: dict[Any, Sequence[Piece]]) -> bool:
    """Grouped experts are read as a stack of matrices, in every layout alike."""
    return any(piece.region.shape != p.shape for p in pieces for piece in pieces[p])


def _optimizer_of(wrappers: Sequence[Any], pieces: dict[Any, Sequence[Piece]]) -> Any:
    """Megatron's that steps this model, or None. A chain is built after its links."""
    for optimizer in reversed(list(known_optimizers)):
        # The distributed optimizer knows its chunks, and may leave a rank no shard of them.
        if any(chunk in wrappers for chunk in getattr(optimizer, "model_chunks", ())):
            return optimizer
        if any(shard.parameter in pieces for shard in shards_of(optimizer)):
            return optimizer
    return None


def _require_readable(optimizer: Any, wrappers: Sequence[Any]) -> None:
    for link in links_of(optimizer):
        for setting, words in _UNREADABLE_SETTINGS.items():
            if getattr(link.config, setting, False):
                raise Unreadable(f"Megatron's {words} cannot be read: turn it off")
    if any(getattr(wrapper.ddp_config, "fp8_param_gather", False) for wrapper in wrappers):
        raise Unreadable("Megatron's weights in fp8 cannot be read: turn off fp8_param_gather")


def _groups(model: LiveModel) -> Groups:
    """A network may have been given groups of its own. Otherwise they are the process's."""
    collections = (vars(module).get("pg_collection") for module in model.modules)
    given = next((found for found in collections if found is not None), None)
    state = sys.modules["megatron.core.parallel_state"]

    def ranks(short_name: str, getter: Any) -> tuple[int, ...]:
        group = getattr(given, short_name, None)
        if not isinstance(group, torch.distributed.ProcessGroup):
            group = getter(check_initialized=False)
        return ranks_in(group)

    return Groups(
        context=ranks("cp", state.get_context_parallel_group),
        tensor=ranks("tp", state.get_tensor_model_parallel_group),
        pipeline=ranks("pp", state.get_pipeline_model_parallel_group),
        expert=ranks("ep", state.get_expert_model_parallel_group),
    )
