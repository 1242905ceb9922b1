"""Recognises torch's own layouts: both FSDPs, DTensors, ZeroRedundancyOptimizer and DDP.

Each may be a stage of a pipeline, and may run under context parallelism.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from harness.engines.layout_protocol import Layout, LiveModel, is_instance, name_with, ranks_in
from harness.engines.reader import ModelReader, Span
from harness.engines.torch.axes import Placed, groups_of, observed
from harness.engines.torch.readers.dtensors import (
    DTensorReader,
    fsdp_groups,
    parameters_under_ddp,
    spec_before_fsdp,
)
from harness.engines.torch.readers.flat_parameters import FlatParameterReader
from harness.engines.torch.readers.placements import is_dtensor, spec_of
from harness.topology import Groups


def flat_parameters(model: LiveModel) -> Layout | None:
    units = model.instances_of(
        "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"
    )
    if not units:
        return None
    placed = [Placed(spec_of(parameter), data_ranks=()) for parameter in model.parameters]
    for unit in units:
        if unit._handle is not None:
            data_ranks = ranks_in(unit.process_group)
            placed += [
                Placed(spec, data_ranks) for spec in unit._handle.flat_param._param_extensions
            ]
    groups, undecided = groups_of(placed, model.pipeline)
    return Layout(
        engine=name_with("FSDP", groups),
        settings={"engine": "fsdp"},
        reader=FlatParameterReader(model.named, model.optimizer, model.scaler),
        dtypes=tuple({unit.mixed_precision.reduce_dtype for unit in units}),
        groups=groups,
        undecided=undecided,
    )


def dtensors(model: LiveModel) -> Layout | None:
    """Recognises FSDP2, and parameters that are DTensors: alone, under FSDP2 or under DDP."""
    # FSDP2 became public in torch 2.6. While it has gathered its parameters they are no DTensors.
    homes = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    has_fsdp = any(model.instances_of(home, "FSDPModule") for home in homes)
    # Only a DDP with a mesh takes DTensors.
    has_ddp = any(getattr(ddp, "device_mesh", None) for ddp in _ddp_wrappers(model))
    has_dtensors = any(spec_of(parameter) for parameter in model.parameters) or (
        has_ddp and any(map(parameters_under_ddp, model.modules))
    )
    if not has_fsdp and not has_dtensors:
        return None

    reader = DTensorReader(model.named, model.optimizer, model.scaler, has_ddp)
    parameter_groups = list(fsdp_groups(model.root))
    dtypes: set[torch.dtype | None] = set(_compression_dtypes(model))
    for group in parameter_groups:
        for managed in group.fsdp_params:
            policy = getattr(managed, "mp_policy", None) or group.mp_policy
            dtypes |= {policy.param_dtype, policy.reduce_dtype}

    groups, undecided = groups_of(_placed(model, reader, parameter_groups), model.pipeline)
    settings = {"engine": "fsdp2"}
    if groups.tensor:
        settings["parallelism"] = "tp"
    if groups.pipeline:
        settings["parallelism"] = "pp"
    wrapper = "FSDP2" if parameter_groups else ""
    if not wrapper and _ddp_wrappers(model):
        wrapper, settings = "DDP", {"engine": "ddp"}
    return Layout(
        engine=name_with(wrapper, groups),
        settings=settings if wrapper or groups.axes else {},
        reader=reader,
        dtypes=tuple(dtypes),
        groups=groups,
        undecided=undecided,
    )


def _placed(model: LiveModel, reader: DTensorReader, fsdp: list[Any]) -> Iterator[Placed]:
    managed_by_id = {id(m.sharded_param): m for group in fsdp for m in group.fsdp_params}
    meshes = {id(m.mesh_info.mesh): m.mesh_info.mesh for m in managed_by_id.values()}
    fsdp_ranks = {key: mesh.mesh.reshape(-1).tolist() for key, mesh in meshes.items()}
    ddp_ranks = {rank for ddp in _ddp_wrappers(model) for rank in ranks_in(ddp.process_group)}
    for parameter in reader.parameters.values():
        if managed := managed_by_id.get(id(parameter)):
            yield Placed(spec_before_fsdp(managed), fsdp_ranks[id(managed.mesh_info.mesh)])
        else:  # what is still a DTensor has been left out of DDP
            yield Placed(spec_of(parameter), () if is_dtensor(parameter) else ddp_ranks)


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
    groups = Groups(context=observed.context, pipeline=model.pipeline)
    return Layout(
        engine=name_with("ZeroRedundancyOptimizer", groups),
        settings={"engine": "zero-redundancy"},
        reader=ZeroRedundancyReader(model.named, model.optimizer.optim, model.scaler),
        dtypes=_compression_dtypes(model),
        groups=groups,
        shares_updates=True,
    )


def replicated(model: LiveModel) -> Layout:
    """Describes a model that nothing shards, under DDP or by itself."""
    wrappers = _ddp_wrappers(model)
    has_ddp = bool(wrappers)
    groups = Groups(context=observed.context, pipeline=model.pipeline)
    return Layout(
        engine=name_with("DDP" if has_ddp else "", groups),
        settings={"engine": "ddp"} if has_ddp else {},
        reader=ModelReader(model.named, model.optimizer, model.scaler),
        dtypes=_compression_dtypes(model),
        groups=groups,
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
