"""Recognises ColossalAI's layouts, whose master weights only their optimizers can reach."""

from typing import Any
from weakref import WeakKeyDictionary

from harness.engines.colossalai.readers import GeminiReader, HybridReader, LegacyReader, ZeroReader
from harness.engines.layout_protocol import Layout, LiveModel, Unreadable, ranks_in
from harness.topology import Groups

# No model refers to its optimizer, so the watcher adds each one whose steps it follows.
known_optimizers: list[Any] = []
# Sharding hides a tie between stages, so the watcher notes the ties of each model that it sees
# wrapped: by the wrapper, and then by each name of a parameter, its first.
first_names_before_sharding: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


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
        settings=_gemini_settings(wrappers[0], optimizer),
        reader=GeminiReader(wrappers[0], optimizer),
        groups=Groups(tensor=ranks_in(optimizer.tp_group)),
        wrapper=optimizer,
        shares_updates=True,
    )


def _gemini_settings(wrapper: Any, optimizer: Any) -> dict[str, Any]:
    """In the terms of `check`'s options, where a `tp_size` of 2 stands for any larger."""
    return {
        "engine": "colossalai-gemini",
        "class_name": _class_name(wrapper.module),
        "tp_size": min(optimizer.tp_size, 2),
        "clip": max_norm_of(optimizer) > 0,
    }


def _class_name(model: Any) -> str:
    return f"{type(model).__module__}.{type(model).__qualname__}"


def hybrid(model: LiveModel) -> Layout | None:
    """Recognises HybridParallelPlugin and MoeHybridParallelPlugin, which wrap a model alike."""
    home = "colossalai.booster.plugin.hybrid_parallel_plugin"
    wrappers = model.instances_of(home, "HybridParallelModule")
    if not wrappers:
        return None
    wrapper = wrappers[0]
    optimizer = _optimizer_of(model, wrapper, "model")
    groups = _hybrid_groups(wrapper)
    if optimizer is None and not groups.axes:
        return None  # it only wraps DDP, and torch's optimizer steps
    has_experts = getattr(wrapper.shard_config, "ep_group", None) is not None
    return Layout(
        engine="ColossalAI's MoE plugin" if has_experts else "ColossalAI's hybrid plugin",
        settings=_hybrid_settings(wrapper, optimizer, groups),
        reader=HybridReader(
            wrapper,
            model.optimizer if optimizer is None else optimizer,
            first_names=first_names_before_sharding.get(wrapper, {}),
        ),
        dtypes=(getattr(optimizer, "_communication_dtype", None),),
        groups=groups,
        wrapper=optimizer,
        shares_updates=optimizer is not None,
    )


def _hybrid_groups(wrapper: Any) -> Groups:
    tensor = ranks_in(wrapper.tp_group)
    # The modes split_gather and ring split sequences among the tensor-parallel ranks themselves.
    sequence = ranks_in(wrapper.sp_group)
    pipeline: tuple[int, ...] = ()
    if (stages := wrapper.stage_manager) is not None:
        # The plugin has made this group already, so asking for it is no collective.
        pipeline = ranks_in(stages.pg_mesh.get_group_along_axis(stages.pipeline_axis))
    return Groups(
        context=() if sequence == tensor else sequence,
        tensor=tensor,
        pipeline=pipeline,
        expert=ranks_in(getattr(wrapper.shard_config, "ep_group", None)),
    )


def _hybrid_settings(wrapper: Any, optimizer: Any, groups: Groups) -> dict[str, Any]:
    """In the terms of `check`'s options for this plugin, which the ledger's entries use."""
    config, stages = wrapper.shard_config, wrapper.stage_manager
    mode = config.sequence_parallelism_mode if config.enable_sequence_parallelism else None
    if groups.expert:
        parallel: str | None = "ep"
    elif groups.pipeline:
        parallel = "tp_pp" if groups.tensor else "pp"
    elif mode:
        parallel = "sp"
    else:
        parallel = "tp" if groups.tensor else None
    pp_style = None
    if getattr(stages, "use_zbv", False):
        pp_style = "zbv"
    elif stages is not None:
        pp_style = "interleaved" if stages.is_interleave else "1f1b"
    settings = {
        "engine": "colossalai-hybrid",
        "class_name": _class_name(wrapper.module.module if wrapper.use_ddp else wrapper.module),
        "parallel": parallel,
        "pp_style": pp_style,
        # Without a pipeline, `check` asks for sequence parallelism by `parallel`.
        "enable_sequence_parallelism": bool(mode and groups.pipeline),
        "sequence_parallelism_mode": mode,
        "enable_flash_attention": config.enable_flash_attention,
        "parallel_output": config.parallel_output,
        "overlap_allgather": getattr(wrapper, "overlap_allgather", False),
        "zero": hasattr(optimizer, "pid_to_bucket_store"),
        "clip": max_norm_of(optimizer) > 0,
    }
    if settings["zero"]:
        settings["zero_stage"] = 2 if optimizer._partition_grads else 1
        settings["overlap_communication"] = optimizer._overlap_communication
    return settings


def max_norm_of(optimizer: Any) -> float:
    """The norm that any of ColossalAI's optimizers clips to, or 0."""
    if hasattr(optimizer, "pid_to_bucket_store"):
        return optimizer._clip_grad_norm
    return getattr(optimizer, "max_norm", 0.0)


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
