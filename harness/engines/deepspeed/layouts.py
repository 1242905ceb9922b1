"""Recognises a model inside DeepSpeed's engine, in any ZeRO stage."""

from harness.engines.deepspeed.readers.zero import DeepSpeedReader
from harness.engines.layout_protocol import NO_OPTIMIZER, Layout, LiveModel, Unreadable, is_instance


def engine(model: LiveModel) -> Layout | None:
    engines = model.instances_of("deepspeed.runtime.engine", "DeepSpeedEngine")
    if not engines:
        return None
    engine = engines[0]
    is_pipeline = is_instance(engine, "deepspeed.runtime.pipe.engine", "PipelineEngine")
    if is_pipeline or engine.dp_world_size != engine.world_size:
        raise Unreadable("DeepSpeed's pipeline, tensor and sequence parallelism cannot be read")
    if engine.has_moe_layers:
        raise Unreadable("DeepSpeed's expert parallelism cannot be read")
    # An engine that only runs a frozen model has no optimizer, or one that only gathers weights.
    optimizer = engine.optimizer if hasattr(engine.optimizer, "param_groups") else NO_OPTIMIZER
    if getattr(optimizer, "swap_optimizer", False):
        raise Unreadable("an optimizer that DeepSpeed offloads to NVMe cannot be read")
    stage = int(engine.zero_optimization_stage())
    return Layout(
        engine=f"DeepSpeed ZeRO-{stage}",
        settings={"engine": "deepspeed", "stage": stage},
        reader=DeepSpeedReader(engine.module, optimizer, model.scaler),
        dtypes=(engine.communication_data_type, engine.get_data_types()[1]),
        wrapper=engine.optimizer,
        shares_updates=engine.optimizer is not None,
    )
