"""Reads whole weights and optimizer state out of the flat parameters of torch's first FSDP.

`summon_full_params` and the state dicts gather and free FSDP's buffers, which would refresh a
stale one; these functions only look. Every rank of the world calls each of them. A rank joins
the shards of its own replica, so replicas that drifted apart show as ranks that disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.engines.all_ranks import from_all_ranks
from harness.engines.protocol import OptimizerState, ShardEnds, Tensors


def plain_name(name: str) -> str:
    """A module's or a parameter's name without FSDP's wrappers."""
    return ".".join(part for part in name.split(".") if part != "_fsdp_wrapped_module")


@dataclass(frozen=True)
class _Slot:
    """One parameter's place in a flat parameter."""

    names: list[str]  # the plain model's first name for it, then those it is tied under
    shape: torch.Size
    handle: Any
    in_shard: slice  # empty if this rank holds none of it
    in_whole: slice
    start: int  # of this rank's part, in the parameter
    original: Tensor | None  # what the optimizer holds under use_orig_params
    holders: list[int]


def _slots(model: nn.Module) -> Iterator[_Slot]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    paths = {module: plain_name(path) for path, module in model.named_modules()}

    def name_of(info: Any) -> str:
        return f"{paths[info.module]}.{info.param_name}".lstrip(".")

    for unit in FullyShardedDataParallel.fsdp_modules(model):
        handle: Any = unit._handle
        if handle is None:
            continue
        flat = handle.flat_param
        holders = [dist.get_rank()]
        if handle.uses_sharded_strategy:
            holders = dist.get_process_group_ranks(handle.process_group)
        extents = zip(handle._get_flat_param_offsets(), flat._is_padding_mask, strict=True)
        in_whole = [slice(first, last + 1) for (first, last), padding in extents if not padding]
        for index, info in enumerate(flat._param_infos):
            tied = [
                shared
                for shared in flat._shared_param_infos
                if shared.prim_module is info.module and shared.prim_param_name == info.param_name
            ]
            place = flat._shard_param_infos[index]
            start = place.offset_in_shard or 0
            yield _Slot(
                names=[name_of(each) for each in (info, *tied)],
                shape=flat._shapes[index],
                handle=handle,
                in_shard=slice(start, start + (place.numel_in_shard or 0)),
                in_whole=in_whole[index],
                start=place.intra_param_start_idx or 0,
                original=flat._params[index] if flat._params else None,
                holders=holders,
            )


def shard_ends(model: nn.Module) -> ShardEnds:
    return {
        slot.names[0]: (slot.start, slot.start + length - 1)
        for slot in _slots(model)
        if (length := slot.in_shard.stop - slot.in_shard.start)
    }


def _join(parts: list[Tensor], shape: torch.Size) -> Tensor:
    """Too few elements stay flat, for the judge to report."""
    joined = torch.cat([part.flatten() for part in parts])
    return joined.view(shape) if joined.numel() == shape.numel() else joined


def _whole(slots: list[_Slot], own_parts: list[Tensor]) -> list[Tensor]:
    parts = from_all_ranks(own_parts)
    return [
        _join([parts[rank][index] for rank in slot.holders], slot.shape)
        for index, slot in enumerate(slots)
    ]


def _master_part(slot: _Slot) -> Tensor:
    if slot.original is not None:
        return slot.original
    return slot.handle.flat_param.detach()[slot.in_shard]


def masters(model: nn.Module) -> Tensors:
    """`model` is the outermost FSDP module, here and below."""
    slots = list(_slots(model))
    tensors = _whole(slots, [_master_part(slot) for slot in slots])
    return {slot.names[0]: tensor for slot, tensor in zip(slots, tensors, strict=True)}


def _next_gathered_part(slot: _Slot) -> Tensor:
    flat = slot.handle.flat_param
    part = _master_part(slot)
    # An original parameter that left the flat one's memory is written back before the gather.
    if part.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr():
        part = getattr(flat, "_local_shard", flat).detach()[slot.in_shard]
    return part.to(slot.handle._fwd_bwd_param_dtype)


def working_weights(model: nn.Module) -> Tensors:
    """What the next forward pass will read: a gathered copy if one was left, else the shards."""
    slots = list(_slots(model))
    weights: Tensors = {}
    tensors = _whole(slots, [_next_gathered_part(slot) for slot in slots])
    for slot, tensor in zip(slots, tensors, strict=True):
        gathered = getattr(slot.handle.flat_param, "_full_param_padded", None)
        if gathered is not None and gathered.untyped_storage().size():
            tensor = gathered[slot.in_whole].view(slot.shape)
        weights |= dict.fromkeys(slot.names, tensor)
    return weights


def _state_part(slot: _Slot, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    if slot.in_shard.start == slot.in_shard.stop:
        return {}
    if slot.original is not None:
        return optimizer.state.get(slot.original, {})
    state = optimizer.state.get(slot.handle.flat_param, {})
    return {key: value if key == "step" else value[slot.in_shard] for key, value in state.items()}


def optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> OptimizerState:
    slots = list(_slots(model))
    parts = from_all_ranks([_state_part(slot, optimizer) for slot in slots])
    state: OptimizerState = {}
    for index, slot in enumerate(slots):
        held = [parts[rank][index] for rank in slot.holders if parts[rank][index]]
        for key in held[0] if held else ():
            values = [part[key] for part in held]
            # A rank's own count where it has one, so that counts which differ show.
            own_step = parts[dist.get_rank()][index].get("step", values[0])
            entry = own_step if key == "step" else _join(values, slot.shape)
            state.setdefault(slot.names[0], {})[key] = entry
    return state
