"""Recognises ColossalAI's layouts, whose master weights only their optimizers can reach."""

from typing import Any

from harness.engines.colossalai.readers import GeminiReader, HybridReader, LegacyReader, ZeroReader
from harness.engines.layout_protocol import (
    Layout,
    LiveModel,
    Unreadable,
    ranks_in,
    unreadable_parallelism,
)
from harness.topology import Groups

# No model refers to its optimizer, so the watcher adds each one whose steps it follows.
known_optimizers: list[Any] = []


def _optimizer_of(model: LiveModel, wrapper: Any, attribute: str) -> Any:
    """Returns the optimizer that keeps this model wrapper in that attribute, or None."""
    for optimizer in (model.optimizer, *known_optimizers):
        if getattr(optimizer, attribute, None) is wrapper:
            return optimizer
    return None


def gemini(model: LiveModel) -> Layout | None:
    wrappers = model.instances_of("colossalai.zero.gemini.gemini_ddp", "GeminiDDP")
    if not wrappers:
        return None
    optimizer = _optimizer_of(model, wrappers[0], "module")
    if optimizer is None:
        raise Unreadable("a model under Gemini has no optimizer to read it through")
    return Layout(
        engine="ColossalAI Gemini",
        settings={"engine": "colossalai-gemini"},
        reader=GeminiReader(wrappers[0], optimizer),
        groups=Groups(tensor=ranks_in(optimizer.tp_group)),
        wrapper=optimizer,
        shares_updates=True,
    )


def hybrid(model: LiveModel) -> Layout | None:
    home = "colossalai.booster.plugin.hybrid_parallel_plugin"
    wrappers = model.instances_of(home, "HybridParallelModule")
    if not wrappers:
        return None
    engine = "ColossalAI's hybrid plugin"
    groups = _hybrid_groups(wrappers[0], model.parameters)
    optimizer = _optimizer_of(model, wrappers[0], "model")
    # The reader does not know which experts a rank holds.
    if groups.expert or (optimizer is None and groups.axes):
        raise unreadable_parallelism(engine, groups)
    if optimizer is None:
        return None  # it only wraps DDP, and torch's optimizer steps
    return Layout(
        engine=engine,
        settings={"engine": "colossalai-hybrid"},
        reader=HybridReader(wrappers[0], optimizer),
        dtypes=(getattr(optimizer, "_communication_dtype", None),),
        groups=groups,
        wrapper=optimizer,
        shares_updates=True,
    )


def _hybrid_groups(wrapper: Any, parameters: list[Any]) -> Groups:
    tensor = ranks_in(wrapper.tp_group)
    # The modes split_gather and ring split sequences among the tensor-parallel ranks themselves.
    sequence = ranks_in(wrapper.sp_group)
    pipeline: tuple[int, ...] = ()
    if (stages := wrapper.stage_manager) is not None:
        # The plugin has made this group already, so asking for it is no collective.
        pipeline = ranks_in(stages.pg_mesh.get_group_along_axis(stages.pipeline_axis))
    expert_groups = (
        parameter.ep_group for parameter in parameters if hasattr(parameter, "ep_group")
    )
    return Groups(
        context=() if sequence == tensor else sequence,
        tensor=tensor,
        pipeline=pipeline,
        expert=ranks_in(next(expert_groups, None)),
    )


def zero(model: LiveModel) -> Layout | None:
    for optimizer in (model.optimizer, *known_optimizers):
        stores = getattr(optimizer, "pid_to_bucket_store", None)
        if stores and any(id(parameter) in stores for parameter in model.parameters):
            return Layout(
                engine="ColossalAI ZeRO",
                settings={"engine": "colossalai-zero"},
                reader=ZeroReader(model.named, optimizer),
                dtypes=(optimizer._communication_dtype,),
                wrapper=optimizer,
                shares_updates=True,
            )
    return None


def legacy(model: LiveModel) -> Layout | None:
    wrappers = model.instances_of("colossalai.legacy.zero.sharded_model", "ShardedModelV2")
    if not wrappers:
        return None
    optimizer = _optimizer_of(model, wrappers[0], "model")
    if optimizer is None:
        raise Unreadable("ColossalAI's legacy ZeRO cannot be read from its model alone")
    return Layout(
        engine="ColossalAI's legacy ZeRO",
        settings={"engine": "colossalai-legacy"},
        reader=LegacyReader(wrappers[0], optimizer),
        wrapper=optimizer,
        shares_updates=True,
    )
