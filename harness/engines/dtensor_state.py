"""Reads whole weights and optimizer state out of DTensor shards, as FSDP2 lays them out.

Every rank of the world calls each function. A rank joins the shards of its own replica, so
replicas that drifted apart show as ranks that disagree. What a rank does not hold, as in a
pipeline, it takes from the first rank that does.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.engines.all_ranks import from_all_ranks
from harness.engines.protocol import OptimizerState, ShardEnds, Tensors

Key = TypeVar("Key")


@dataclass(frozen=True)
class _Shard:
    values: Tensor
    # For each mesh dimension that cuts the tensor, the outermost cut first: the tensor's
    # dimension, and the ranks that hold the parts.
    cuts: tuple[tuple[int, list[int]], ...]


def _shard_of(tensor: Any, values: Tensor | None = None) -> _Shard:
    mesh = tensor.device_mesh
    # A strided shard cuts what a later mesh dimension has cut already.
    inner_last = sorted(enumerate(tensor.placements), key=lambda p: hasattr(p[1], "split_factor"))
    cuts = tuple(
        (placement.dim, dist.get_process_group_ranks(mesh.get_group(mesh_dim)))
        for mesh_dim, placement in inner_last
        if not placement.is_replicate()
    )
    return _Shard(tensor._local_tensor if values is None else values, cuts)


def _join(shards: Mapping[int, _Shard], rank: int, depth: int = 0) -> Tensor:
    shard = shards[rank]
    if depth == len(shard.cuts):
        return shard.values
    dim, holders = shard.cuts[depth]
    # A rank that never stepped a parameter has no moments for it, which the judge then reports.
    parts = [_join(shards, holder, depth + 1) for holder in holders if holder in shards]
    # FSDP2 does not keep the other dimensions of an empty tensor-parallel shard.
    return torch.cat([part for part in parts if part.numel()] or parts[:1], dim)


def whole(held: Mapping[Key, Any]) -> dict[Key, Any]:
    """The values of all ranks, with each DTensor made whole."""
    from torch.distributed.tensor import DTensor

    own = {key: _shard_of(v) if isinstance(v, DTensor) else v for key, v in held.items()}
    by_key: dict[Key, dict[int, Any]] = {}
    for rank, values in enumerate(from_all_ranks(own)):
        for key, value in values.items():
            by_key.setdefault(key, {})[rank] = value
    joined = {}
    del values
    for key in list(by_key):
        by_rank = by_key.pop(key)  # so that the parts are freed as they are joined
        rank = dist.get_rank() if key in held else min(by_rank)
        joined[key] = _join(by_rank, rank) if isinstance(by_rank[rank], _Shard) else by_rank[rank]
    return joined


def whole_optimizer_state(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]
) -> OptimizerState:
    """`parameters` names the tensors that the optimizer was given."""
    held = {
        (name, key): value
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    state: OptimizerState = {}
    for (name, key), value in whole(held).items():
        state.setdefault(name, {})[key] = value
    return state


def _fsdp_groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def _fsdp_parameters(model: nn.Module) -> Iterator[Any]:
    for group in _fsdp_groups(model):
        yield from group.fsdp_params


def shard_ends(model: nn.Module, parameters: Mapping[str, Tensor]) -> ShardEnds:
    """`parameters` names the sharded ones."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    ends = {}
    for parameter in _fsdp_parameters(model):
        size = parameter._orig_size
        dim = parameter.fsdp_placement.dim if hasattr(parameter, "fsdp_placement") else 0
        before = parameter.mesh_info.shard_mesh_rank * parameter.padded_sharded_param_size[dim]
        after = size[dim] - before - parameter.sharded_size[dim]
        if parameter.sharded_size.numel():
            stride = size[dim + 1 :].numel()
            name = names[id(parameter.sharded_param)]
            ends[name] = (before * stride, size.numel() - 1 - after * stride)
    return ends


def working_weights(model: nn.Module) -> Tensors:
    """What the next forward pass will read, without running FSDP2's own all-gather.

    That is the unsharded parameter if one was left in place. Otherwise it is the padded buffer
    that FSDP2 gathers from, which ought to share its memory with the optimizer's shard.
    """
    managed = {id(parameter.sharded_param): parameter for parameter in _fsdp_parameters(model)}
    policies = {
        # torch 2.5 has it on the group only, and 2.16 on the parameter only.
        id(parameter): getattr(parameter, "mp_policy", None) or group.mp_policy
        for group in _fsdp_groups(model)
        for parameter in group.fsdp_params
    }
    resharded = {
        id(parameter._sharded_post_forward_param): parameter
        for parameter in managed.values()
        if parameter.sharded_state.name == "SHARDED_POST_FORWARD"
    }
    held: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    flat_sizes = {}
    for name, registered in held.items():
        if (parameter := resharded.get(id(registered))) is not None:
            # After an evaluation pass: even parts of the padded flat tensor, on fewer ranks.
            group = parameter.post_forward_mesh_info.shard_process_group
            cut = (0, dist.get_process_group_ranks(group))
            held[name] = _Shard(parameter._sharded_post_forward_param_data, (cut,))
            flat_sizes[name] = parameter._orig_size
        elif (parameter := managed.get(id(registered))) is not None:
            padded = parameter._sharded_param_data.view(parameter.padded_sharded_param_size)
            values = padded[tuple(map(slice, parameter.sharded_size))]
            dtype = policies[id(parameter)].param_dtype or values.dtype
            held[name] = _shard_of(registered, values.to(dtype))
    weights = whole(held)
    return weights | {name: weights[name][: s.numel()].view(s) for name, s in flat_sizes.items()}
