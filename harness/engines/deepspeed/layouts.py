"""Recognises a model inside DeepSpeed's engine: any ZeRO stage, with or without a pipeline."""

from typing import Any

from harness.engines.deepspeed.readers import DeepSpeedReader
from harness.engines.layout_protocol import NO_OPTIMIZER, Layout, LiveModel, Unreadable, is_instance
from harness.topology import Groups

# These subclasses of ZeRO's optimizers step in ways of their own, which the reader does not know.
_OTHER_OPTIMIZERS = {
    "ZenFlow": ("deepspeed.runtime.zenflow.zenflow_stage_1_and_2", "ZenFlowZeroOptimizer"),
    "SuperOffload": (
        "deepspeed.runtime.superoffload.superoffload_stage3",
        "SuperOffloadOptimizer_Stage3",
    ),
    "Reflow": ("deepspeed.runtime.reflow.reflow_stage3", "ReflowOptimizer_Stage3"),
}


def zero(model: LiveModel) -> Layout | None:
    engines = model.instances_of("deepspeed.runtime.engine", "DeepSpeedEngine")
    if not engines:
        return None
    engine = engines[0]
    stage = int(engine.zero_optimization_stage())
    settings = {"engine": "deepspeed", "stage": stage}
    stage_ranks: tuple[int, ...] = ()
    if is_instance(engine, "deepspeed.runtime.pipe.engine", "PipelineEngine"):
        settings["pipeline"] = True
        stage_ranks = tuple(engine.grid.pp_group)
    _require_readable(engine, pipeline_stages=len(stage_ranks) or 1)

    # An engine that only runs a frozen model has no optimizer, or one that only gathers weights.
    optimizer = engine.optimizer if hasattr(engine.optimizer, "param_groups") else NO_OPTIMIZER
    inner = engine.module if model.plain is None else model.plain
    return Layout(
        engine=f"DeepSpeed ZeRO-{stage}",
        settings=settings,
        reader=DeepSpeedReader(inner, optimizer, model.scaler),
        dtypes=(engine.communication_data_type, engine.get_data_types()[1]),
        groups=Groups(pipeline=stage_ranks if len(stage_ranks) > 1 else ()),
        wrapper=engine.optimizer,
        shares_updates=engine.optimizer is not None,
    )


def _require_readable(engine: Any, pipeline_stages: int) -> None:
    # Under Ulysses, DeepSpeed may give no data-parallel size at all.
    if engine.dp_world_size != engine.world_size // pipeline_stages:
        raise Unreadable("DeepSpeed's tensor and sequence parallelism cannot be read")
    if engine.has_moe_layers:
        raise Unreadable("DeepSpeed's expert parallelism cannot be read")
    if getattr(engine.optimizer, "swap_optimizer", False):
        raise Unreadable("an optimizer that DeepSpeed offloads to NVMe cannot be read")
    for title, (module, name) in _OTHER_OPTIMIZERS.items():
        if is_instance(engine.optimizer, module, name):
            raise Unreadable(f"DeepSpeed's {title} optimizer cannot be read")
