"""Applies tensor parallelism and `fully_shard` to a model, as the options say."""

import itertools
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from harness.case import Options
from harness.engines import wrap_units
from harness.engines.recipe import Recipe

PREFETCHED_UNITS = 2  # one would be what FSDP2 does by itself


def fsdp2_api() -> Any:
    import torch.distributed.fsdp as api

    if hasattr(api, "fully_shard"):
        return api
    import torch.distributed._composable.fsdp as before_it_was_public

    return before_it_was_public


def split_layers(model: nn.Module) -> list[nn.Linear | nn.Embedding]:
    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    left_out = wrap_units.never_called(model)
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.Embedding)
        and uses[id(module.weight)] == 1
        and module not in left_out
    ]


def parallelize_layers(model: nn.Module, mesh: DeviceMesh, style: str) -> None:
    """Splits each untied linear layer and embedding. Activations stay whole, so any model fits."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    parallel = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}[style]
    # One by one: torch 2.5.1 misreads a plan's path if a name recurs in it, as in "child.child".
    for layer in split_layers(model):
        plan = parallel(input_layouts=Replicate(), output_layouts=Replicate())
        parallelize_module(layer, mesh, plan)


def _groups(model: nn.Module, wrap: str) -> list[list[nn.Module]]:
    """The modules of each unit, parents first and otherwise in the model's order."""
    if wrap == "pairs":
        blocks = wrap_units.blocks(model)
        return [blocks[start : start + 2] for start in range(0, len(blocks), 2)]
    return [[module] for module in wrap_units.units(model, wrap)]


def _arguments(mesh: DeviceMesh, options: Options, recipe: Recipe) -> dict[str, Any]:
    from torch.distributed.tensor import Shard

    api = fsdp2_api()
    arguments: dict[str, Any] = {"mesh": mesh}
    if recipe.weights != torch.float32:
        reduce_dtype = torch.float32 if options["reduce_dtype"] == "fp32" else None
        arguments["mp_policy"] = api.MixedPrecisionPolicy(recipe.weights, reduce_dtype)
    if options["reshard_after_forward"] != "auto":
        arguments["reshard_after_forward"] = options["reshard_after_forward"]
    if options["offload"]:
        arguments["offload_policy"] = api.CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    if dim := int(options["shard_dim"]):
        shards = mesh.size(mesh.ndim - 1)
        # FSDP2 pads only the first dimension.
        arguments["shard_placement_fn"] = lambda tensor: (
            Shard(dim) if tensor.ndim > dim and tensor.size(dim) % shards == 0 else None
        )
    return arguments


def _prefetch_neighbours(units: list[Any]) -> None:
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 :][:PREFETCHED_UNITS])
        unit.set_modules_to_backward_prefetch(units[:index][::-1][:PREFETCHED_UNITS])


def shard(model: Any, mesh: DeviceMesh, options: Options, recipe: Recipe) -> None:
    fully_shard = fsdp2_api().fully_shard
    arguments = _arguments(mesh, options, recipe)
    groups = _groups(model, str(options["wrap"]))
    for group in reversed(groups):
        fully_shard(group if len(group) > 1 else group[0], **arguments)
    fully_shard(model, **arguments)

    units: list[Any] = [group[0] for group in groups]
    if options["prefetch"]:
        _prefetch_neighbours(units)
    for unit in itertools.chain(units, [model]):
        if options["gradient_division"] != "avg":
            unit.set_force_sum_reduction_for_comms(True)
        if options["gradient_division"] == "factor" or options["premul_sum"]:
            unit.set_gradient_divide_factor(mesh.size())
