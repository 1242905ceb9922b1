"""Recognises torch's own layouts: both FSDPs, tensor parallelism, ZeroRedundancyOptimizer, DDP."""

from collections.abc import Iterable
from typing import Any

import torch

from harness.engines.layout_protocol import Layout, LiveModel, Unreadable, is_instance
from harness.engines.reader import ModelReader, Span
from harness.engines.torch.readers.dtensors import DTensorReader, fsdp_groups
from harness.engines.torch.readers.flat_parameters import FlatParameterReader
from harness.topology import Groups


def flat_parameters(model: LiveModel) -> Layout | None:
    units = model.instances_of(
        "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"
    )
    if not units:
        return None
    if any(getattr(unit, "_fsdp_extension", None) for unit in units):
        raise Unreadable("the first FSDP cannot be read over tensor parallelism; FSDP2 can")
    return Layout(
        engine="FSDP",
        settings={"engine": "fsdp"},
        reader=FlatParameterReader(model.named, model.optimizer, model.scaler),
        dtypes=tuple({unit.mixed_precision.reduce_dtype for unit in units}),
    )


def dtensors(model: LiveModel) -> Layout | None:
    """Recognises FSDP2, tensor parallelism by DTensor, and the one over the other."""
    # FSDP2 became public in torch 2.6. While it has gathered its parameters they are no DTensors.
    homes = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    has_fsdp = any(model.instances_of(home, "FSDPModule") for home in homes)
    if not has_fsdp and not any(map(_is_dtensor, model.parameters)):
        return None

    reader = DTensorReader(model.named, model.optimizer, model.scaler)
    parameter_groups = list(fsdp_groups(model.root))
    dtypes = set()
    for group in parameter_groups:
        for managed in group.fsdp_params:
            policy = getattr(managed, "mp_policy", None) or group.mp_policy
            dtypes |= {policy.param_dtype, policy.reduce_dtype}

    tensor_group = _tensor_group(reader, parameter_groups)
    names = ["FSDP2"] if parameter_groups else []
    settings = {"engine": "fsdp2"}
    if tensor_group:
        names.append("tensor parallelism")
        settings["parallelism"] = "tp"
    if model.pipeline:
        names.append("pipeline parallelism")
        settings["parallelism"] = "pp"
    return Layout(
        engine=" with ".join(names),
        settings=settings if names else {},
        reader=reader,
        dtypes=tuple(dtypes),
        groups=Groups(tensor=tensor_group, pipeline=model.pipeline),
    )


def _is_dtensor(tensor: Any) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def _tensor_group(reader: DTensorReader, parameter_groups: list[Any]) -> tuple[int, ...]:
    """FSDP2's dimensions come first in a parameter's mesh. The rest are tensor-parallel."""
    data_dimensions = {
        id(managed.sharded_param): managed.mesh_info.mesh.ndim
        for group in parameter_groups
        for managed in group.fsdp_params
    }
    # Parameters share a few meshes, and indexing one is slow.
    meshes = {
        (id(parameter.device_mesh), data_dimensions.get(id(parameter), 0)): parameter.device_mesh
        for parameter in reader.parameters.values()
        if _is_dtensor(parameter)
    }
    ranks: set[int] = set()
    for (_, dimensions), mesh in meshes.items():
        place = tuple(mesh.get_coordinate()[:dimensions])
        ranks.update(mesh.mesh[place].reshape(-1).tolist())
    return tuple(sorted(ranks)) if len(ranks) > 1 else ()


class ZeroRedundancyReader(ModelReader):
    """Each rank steps some whole parameters, which its local optimizer holds.

    It avoids `consolidate_state_dict`, which also copies settings to the local optimizer.
    """

    def spans(self) -> Iterable[Span]:
        stepped = {tensor for group in self.optimizer.param_groups for tensor in group["params"]}
        return (span for span in super().spans() if span.stepped in stepped)


def zero_redundancy(model: LiveModel) -> Layout | None:
    home = "torch.distributed.optim.zero_redundancy_optimizer"
    if not is_instance(model.optimizer, home, "ZeroRedundancyOptimizer"):
        return None
    return Layout(
        engine="ZeroRedundancyOptimizer",
        settings={"engine": "zero-redundancy"},
        reader=ZeroRedundancyReader(model.named, model.optimizer.optim, model.scaler),
        dtypes=_compression_dtypes(model),
        shares_updates=True,
    )


def replicated(model: LiveModel) -> Layout:
    """Describes a model that nothing shards, under DDP or by itself."""
    wrappers = _ddp_wrappers(model)
    has_ddp = bool(wrappers)
    return Layout(
        engine="DDP" if has_ddp else "",
        settings={"engine": "ddp"} if has_ddp else {},
        reader=ModelReader(model.named, model.optimizer, model.scaler),
        dtypes=_compression_dtypes(model),
        # Otherwise the script may have cut the model by hand.
        is_replicated=has_ddp and all(map(_covers_everything, wrappers)),
    )


def _covers_everything(ddp: Any) -> bool:
    world_size = torch.distributed.get_world_size()
    return ddp.process_group.size() == world_size and not ddp.parameters_to_ignore


def _ddp_wrappers(model: LiveModel) -> list[Any]:
    return model.instances_of("torch.nn.parallel.distributed", "DistributedDataParallel")


def _compression_dtypes(model: LiveModel) -> tuple[torch.dtype, ...]:
    """DDP keeps only the name of a communication hook, such as `bf16_compress_hook`."""
    hooks = [str(ddp._get_ddp_logging_data().get("comm_hook")) for ddp in _ddp_wrappers(model)]
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    return tuple(dtype for name, dtype in dtypes.items() if any(name in hook for hook in hooks))
