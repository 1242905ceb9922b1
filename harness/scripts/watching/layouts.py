"""Tells from a live model how it is sharded, and so which state reader serves it."""

import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.engines.colossalai.readers.gemini import GeminiReader
from harness.engines.colossalai.readers.zero import ZeroReader
from harness.engines.deepspeed.readers.zero import DeepSpeedReader
from harness.engines.reader import ModelReader
from harness.engines.torch.readers.dtensors import DTensorReader, fsdp_groups
from harness.engines.torch.readers.flat_parameters import FlatParameterReader
from harness.engines.torch.readers.zero_redundancy import ZeroRedundancyReader
from harness.scripts.watching.models import modules_in
from harness.scripts.watching.patching import Unreadable

NO_OPTIMIZER = SimpleNamespace(state={}, param_groups=[])
colossalai_optimizers: list[Any] = []


class Layout(NamedTuple):
    engine: str
    reader: ModelReader
    dtypes: tuple[torch.dtype | None, ...] = ()  # that the script asks for, and no tensor shows
    alike_ranks: tuple[int, ...] = ()  # under tensor parallelism, those that share a replica
    wrapper: Any = None  # the engine's own optimizer


# Others have classes of these names too, as Megatron and Apex have a DistributedDataParallel.
_LIBRARY_OF = {
    **dict.fromkeys(("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"), "torch"),
    **dict.fromkeys(("DeepSpeedEngine", "PipelineEngine"), "deepspeed"),
    "ZeroRedundancyOptimizer": "torch",
    "GeminiDDP": "colossalai",
    "SeedableRandomSampler": "accelerate",
}


def is_a(thing: object, class_name: str) -> bool:
    """Without importing a library that the script may not use."""
    return _descends(type(thing), class_name)


def _descends(kind: type, class_name: str) -> bool:
    library = f"{_LIBRARY_OF[class_name]}."
    return any(b.__name__ == class_name and b.__module__.startswith(library) for b in kind.__mro__)


def layout_of(root: nn.Module, optimizer: Any = NO_OPTIMIZER) -> Layout:
    modules = modules_in(root)

    def those(class_name: str) -> list[Any]:
        kinds = {kind for kind in set(map(type, modules)) if _descends(kind, class_name)}
        return [module for module in modules if type(module) in kinds]

    if engines := those("DeepSpeedEngine"):
        return _deepspeed(engines[0])
    if gemini := those("GeminiDDP"):
        own = [o for o in colossalai_optimizers if getattr(o, "module", None) is gemini[0]]
        if not own:
            raise Unreadable("a model under Gemini has no optimizer to read it through")
        return Layout("ColossalAI Gemini", GeminiReader(gemini[0], own[0]), wrapper=own[0])
    parameters = list(root.parameters())
    for wrapper in colossalai_optimizers:
        if any(id(p) in getattr(wrapper, "pid_to_bucket_store", ()) for p in parameters):
            reader = ZeroReader(SimpleNamespace(unwrap=lambda: root), wrapper)
            return Layout("ColossalAI ZeRO", reader, (wrapper._communication_dtype,), (), wrapper)
    if units := those("FullyShardedDataParallel"):
        if any(getattr(unit, "_fsdp_extension", None) for unit in units):
            raise Unreadable("the first FSDP cannot be read over tensor parallelism; FSDP2 can")
        dtypes = tuple(unit.mixed_precision.reduce_dtype for unit in units)
        return Layout("FSDP", FlatParameterReader(root, optimizer), dtypes)
    if those("FSDPModule") or any(hasattr(parameter, "placements") for parameter in parameters):
        return _dtensors(root, optimizer)
    replicas = those("DistributedDataParallel")
    hooks = " ".join(str(ddp._get_ddp_logging_data().get("comm_hook")) for ddp in replicas)
    dtypes = tuple(d for n, d in (("bf16", torch.bfloat16), ("fp16", torch.half)) if n in hooks)
    if is_a(optimizer, "ZeroRedundancyOptimizer"):
        return Layout("ZeroRedundancyOptimizer", ZeroRedundancyReader(root, optimizer), dtypes)
    return Layout("DDP" if replicas else "", ModelReader(root, optimizer), dtypes)


def _deepspeed(engine: Any) -> Layout:
    if is_a(engine, "PipelineEngine") or engine.dp_world_size != engine.world_size:
        raise Unreadable("DeepSpeed's pipeline, tensor and sequence parallelism cannot be read")
    if engine.has_moe_layers:
        raise Unreadable("DeepSpeed's expert parallelism cannot be read")
    wrapper = engine.optimizer if hasattr(engine.optimizer, "param_groups") else NO_OPTIMIZER
    if getattr(wrapper, "swap_optimizer", False):
        raise Unreadable("an optimizer that DeepSpeed offloads to NVMe cannot be read")
    name = f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}"
    dtypes = (engine.communication_data_type, engine.get_data_types()[1])
    return Layout(name, DeepSpeedReader(engine.module, wrapper), dtypes, (), engine.optimizer)


def _dtensors(root: nn.Module, optimizer: Any) -> Layout:
    reader = DTensorReader(root, optimizer)
    groups = list(fsdp_groups(root))
    managed = {id(each.sharded_param): each for group in groups for each in group.fsdp_params}
    alike = set()
    for parameter in reader.parameters.values():
        if hasattr(parameter, "placements"):
            # FSDP2's dimensions of the mesh come first, and are the data-parallel ones.
            own = managed.get(id(parameter))
            alike |= set(_ranks_along(parameter.device_mesh, own.mesh_info.mesh.ndim if own else 0))
    policies = (getattr(m, "mp_policy", None) or g.mp_policy for g in groups for m in g.fsdp_params)
    dtypes = {d for policy in policies for d in (policy.param_dtype, policy.reduce_dtype)}
    names = ["FSDP2"] * bool(groups) + ["tensor parallelism"] * (len(alike) > 1)
    return Layout(" with ".join(names), reader, tuple(dtypes), tuple(sorted(alike)))


def _ranks_along(mesh: Any, first_dimension: int) -> Iterator[int]:
    place = tuple(itertools.islice(mesh.get_coordinate(), first_dimension))
    return iter(mesh.mesh[place].reshape(-1).tolist())
