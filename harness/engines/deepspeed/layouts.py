"""Recognises a model inside DeepSpeed's engine: any ZeRO stage, with any model parallelism."""

from typing import Any

from harness.engines.deepspeed.model_parallel import WholeModel, autoep_layers, moe_layers
from harness.engines.deepspeed.readers import DeepSpeedReader
from harness.engines.layout_protocol import (
    NO_OPTIMIZER,
    Layout,
    LiveModel,
    Unreadable,
    is_instance,
    ranks_in,
)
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
# An `mpu` may have any of these. DeepSpeed looks for them in this order.
_TENSOR_GETTERS = (
    "get_tensor_model_parallel_group",
    "get_slice_parallel_group",
    "get_model_parallel_group",
)
_PIPELINE_GETTERS = ("get_pipeline_model_parallel_group", "get_pipe_parallel_group")
MOST_STAGES_IN_THE_LEDGER = 3  # which stands for any more


def zero(model: LiveModel) -> Layout | None:
    engines = model.instances_of("deepspeed.runtime.engine", "DeepSpeedEngine")
    if not engines:
        return None
    engine = engines[0]
    groups = _groups_of(engine, model)
    _require_readable(engine, groups)

    # An engine that only runs a frozen model has no optimizer, or one that only gathers weights.
    optimizer = engine.optimizer if hasattr(engine.optimizer, "param_groups") else NO_OPTIMIZER
    whole = WholeModel(model, part=engine.module if model.plain is None else model.plain)
    return Layout(
        engine=f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}",
        settings=_settings_of(engine),
        reader=DeepSpeedReader(whole, optimizer, model.scaler),
        dtypes=(engine.communication_data_type, engine.get_data_types()[1]),
        groups=groups,
        wrapper=engine.optimizer,
        shares_updates=engine.optimizer is not None,
    )


def _settings_of(engine: Any) -> dict[str, Any]:
    """In the terms of `check`'s options, which the ledger's entries use."""
    settings = {"engine": "deepspeed", "stage": int(engine.zero_optimization_stage())}
    if not is_instance(engine, "deepspeed.runtime.pipe.engine", "PipelineEngine"):
        return settings | {"pipeline": False}
    return settings | {
        "pipeline": True,
        "num_stages": min(engine.num_stages, MOST_STAGES_IN_THE_LEDGER),
        "clip": engine.gradient_clipping() > 0,
    }


def _groups_of(engine: Any, model: LiveModel) -> Groups:
    """The engine's `mpu` is the script's own, a pipeline's grid, AutoTP's groups or Ulysses's."""
    context: tuple[int, ...] = ()
    if engine.sequence_parallel_size > 1:
        context = ranks_in(engine.seq_parallel_group)
    tensor = _ask(engine.mpu, _TENSOR_GETTERS)
    # Layers may differ in their number of expert-parallel ranks.
    experts = [ranks_in(layer.ep_group) for layer in (*moe_layers(model), *autoep_layers(model))]
    return Groups(
        context=context,
        tensor=() if tensor == context else tensor,  # Ulysses calls its group model-parallel
        pipeline=_ask(engine.mpu, _PIPELINE_GETTERS),
        expert=max(experts, key=len, default=()),
    )


def _ask(mpu: Any, getters: tuple[str, ...]) -> tuple[int, ...]:
    """Returns the ranks that the first of these methods gives, of those that the `mpu` has."""
    for getter in getters:
        if hasattr(mpu, getter):
            return ranks_in(getattr(mpu, getter)())
    return ()


def _require_readable(engine: Any, groups: Groups) -> None:
    # Under Ulysses, DeepSpeed may give no data-parallel size at all.
    replica_size = max(len(groups.tensor), 1) * max(len(groups.pipeline), 1)
    data_size = engine.dp_world_size or 1
    if engine.zero_optimization() and data_size * replica_size > engine.world_size:
        raise Unreadable(
            f"its mpu has data-parallel groups of {data_size} ranks and model-parallel groups of "
            f"{replica_size}, among only {engine.world_size}. ZeRO then joins the slices of ranks "
            "that hold different weights: check the mpu's get_data_parallel_group"
        )
    if getattr(engine.optimizer, "swap_optimizer", False):
        raise Unreadable("an optimizer that DeepSpeed offloads to NVMe cannot be read")
    for title, (module, name) in _OTHER_OPTIMIZERS.items():
        if is_instance(engine.optimizer, module, name):
            raise Unreadable(f"DeepSpeed's {title} optimizer cannot be read")
