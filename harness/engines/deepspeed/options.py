"""DeepSpeed's options, the cases that it refuses, and the recipe that it promises."""

from collections.abc import Iterator

import torch

from harness.case import Case, Options, OptionValue, spell
from harness.engines.recipe import DTYPES, Recipe
from harness.workload.traits import ModelTraits

# Sizes, in elements. The smallest model has tensors on both sides of the first two.
TINY = 64
BIAS_SIZED = 12
WHOLE_MODEL = 2**16

AXES: dict[str, tuple[OptionValue, ...]] = {
    "stage": (1, 2, 3, 0),
    "pipeline": (False, True),
    # How a step is driven.
    "boundary": ("counted", "manual", "unmanaged", "coalesced"),
    "backward": ("engine", "undivided", "tensor"),
    # Precision.
    "torch_autocast": (False, True),
    "grad_accum_dtype": ("default", "fp32"),
    "communication_data_type": ("default", "fp32"),
    "buffer_dtype": ("default", "weights"),
    "bf16_optimizer_states": (False, True),
    "immediate_grad_update": (False, True),
    # Reduction.
    "prescale_gradients": (False, True),
    "gradient_predivide_factor": (1.0, 2.0),
    "gradient_allreduce_op": ("mean", "sum"),
    "reduce_bucket_size": (TINY, WHOLE_MODEL),
    "reduce_scatter": (True, False),
    "contiguous_gradients": (True, False),
    "overlap_comm": (False, True),
    "offload_optimizer": (False, True),
    # Stages 1 and 2.
    "use_multi_rank_bucket_allreduce": (True, False),
    "round_robin_gradients": (False, True),
    "parameter_alignment": (False, True),
    "retain_gpu_grad_partition_until_step": (False, True),
    # Stage 3.
    "offload_param": (False, True),
    "zero_hpz_partition_size": (1, 2),
    "sub_group_size": (TINY, WHOLE_MODEL),
    "param_persistence_threshold": (0, BIAS_SIZED),
    "prefetch_bucket_size": (TINY, 0, WHOLE_MODEL),
    "max_reuse_distance": (0, WHOLE_MODEL),
    "fetch": ("coalesced", "sequential", "all_reduce"),
    "memory_efficient_linear": (True, False),
    "leaf_module": (False, True),
    # The pipeline.
    "num_stages": (2, 3, 1),
    "dualpipev": (False, True),
    "stage_recompute": ("off", "reentrant", "non_reentrant"),
}

_ZERO = ("reduce_bucket_size", "reduce_scatter", "contiguous_gradients", "overlap_comm")
_ZERO_STORAGE = ("offload_optimizer", "bf16_optimizer_states")
_STAGES_1_AND_2 = (
    "use_multi_rank_bucket_allreduce",
    "round_robin_gradients",
    "parameter_alignment",
)
_STAGE_3 = (
    "offload_param",
    "zero_hpz_partition_size",
    "sub_group_size",
    "param_persistence_threshold",
    "prefetch_bucket_size",
    "max_reuse_distance",
    "fetch",
    "memory_efficient_linear",
    "leaf_module",
)
_PIPELINE = ("num_stages", "dualpipev", "stage_recompute")
_SCALING = ("prescale_gradients", "gradient_predivide_factor")
_CAST_WEIGHTS = ("grad_accum_dtype", "communication_data_type", "buffer_dtype")


def casts_weights(case: Case, options: Options) -> bool:
    return case.precision != "fp32" and not options["torch_autocast"]


def uses_bf16_optimizer(case: Case, options: Options) -> bool:
    """Whether DeepSpeed wraps the optimizer in BF16_Optimizer, and not in ZeRO's own class."""
    if case.precision != "bf16" or options["torch_autocast"]:
        return False
    if options["stage"] == 0:
        return bool(options["pipeline"])
    accumulates_in_fp32 = options["grad_accum_dtype"] == "fp32"
    return options["stage"] == 1 and accumulates_in_fp32 and not options["offload_optimizer"]


def recipe_of(case: Case, options: Options) -> Recipe:
    compute = DTYPES[case.precision]
    weights = compute if casts_weights(case, options) else torch.float32
    # Under autocast, ZeRO sends the gradients of linear and convolution layers in 16 bits.
    sent = compute if options["stage"] else weights
    masters = torch.bfloat16 if options["bf16_optimizer_states"] else torch.float32
    unwrapped = options["stage"] == 0 and not casts_weights(case, options)
    return Recipe(
        compute=compute,
        autocast=bool(options["torch_autocast"]),
        reduction=DTYPES.get(str(options["communication_data_type"]), sent),
        accumulation=DTYPES.get(str(options["grad_accum_dtype"]), weights),
        buffers=weights if options["buffer_dtype"] == "weights" else torch.float32,
        masters=masters,
        optimizer_state=masters,
        unused="stepped",
        # Each of DeepSpeed's optimizer wrappers skips, and tells the engine so. A bare optimizer
        # has only torch's GradScaler, in fp16.
        skips_nonfinite=not unwrapped or case.precision == "fp16",
        schedules_skipped_steps=unwrapped,
    )


def refusals(case: Case, options: Options, traits: ModelTraits) -> Iterator[str]:
    for names, needs in _idle_options(case, options):
        for name in names:
            if options[name] != AXES[name][0]:
                yield f"{name}={spell(options[name])} needs {needs}"
    if options["pipeline"]:
        yield from _pipeline_refusals(case, options, traits)
    else:
        yield from _loop_refusals(case, options)
    yield from _layout_refusals(case, options, traits)


def _idle_options(case: Case, options: Options) -> Iterator[tuple[tuple[str, ...], str]]:
    """The options that DeepSpeed ignores or rejects in this case, with what they need."""
    stage = options["stage"]
    bf16_optimizer = uses_bf16_optimizer(case, options)
    if stage != 3:
        yield _STAGE_3, "stage 3"
    if stage not in (1, 2):
        yield _STAGES_1_AND_2, "stage 1 or 2"
    if stage == 0:
        yield (*_ZERO, *_ZERO_STORAGE, "grad_accum_dtype"), "stage 1, 2 or 3"
    if stage == 3:
        yield ("gradient_allreduce_op",), "stage 0, 1 or 2"
    if options["pipeline"]:
        yield ("boundary", "backward", "overlap_comm"), "an engine without a pipeline"
    else:
        yield _PIPELINE, "pipeline=true"

    if case.precision == "fp32":
        yield ("torch_autocast",), "fp16 or bf16"
    if not casts_weights(case, options):
        yield (*_CAST_WEIGHTS, "bf16_optimizer_states"), "16-bit weights"
    if case.precision != "bf16" or options["offload_optimizer"]:
        yield ("bf16_optimizer_states",), "bf16, and no offload of a torch optimizer"
    if bf16_optimizer:
        zero_only = (*_ZERO, *_STAGES_1_AND_2, "bf16_optimizer_states")
        yield zero_only, "ZeRO's optimizer, which BF16_Optimizer replaces in this case"
    else:
        yield ("immediate_grad_update",), "a case that DeepSpeed gives to BF16_Optimizer"

    if options["gradient_allreduce_op"] == "sum":
        yield _SCALING, "gradients that are averaged"
    if stage in (2, 3) and options["reduce_scatter"]:
        yield _SCALING, "reduce_scatter=false in stages 2 and 3"
    if options["prescale_gradients"]:
        yield ("gradient_predivide_factor",), "prescale_gradients=false"
    if not (stage == 2 and options["offload_optimizer"] and options["grad_accum_dtype"] == "fp32"):
        yield ("retain_gpu_grad_partition_until_step",), "stage 2, offload and fp32 accumulation"


def _loop_refusals(case: Case, options: Options) -> Iterator[str]:
    stage, boundary = options["stage"], options["boundary"]
    has_zero_optimizer = stage != 0 and not uses_bf16_optimizer(case, options)
    if case.no_sync and stage in (2, 3):
        yield "no_sync cannot hold back gradients that stages 2 and 3 partition"
    if case.no_sync and boundary != "counted":
        yield f"no_sync and boundary={boundary} are two ways to end an accumulation"
    if boundary == "coalesced" and not has_zero_optimizer:
        yield "coalesce_grad_reduction needs ZeRO's optimizer"
    if boundary == "unmanaged" and stage == 1 and options["overlap_comm"]:
        yield "unmanaged accumulation overlaps communication only in stages 2 and 3"
    if options["backward"] == "tensor" and stage == 0:
        yield "stage 0 has no Tensor.backward"


def _pipeline_refusals(case: Case, options: Options, traits: ModelTraits) -> Iterator[str]:
    num_stages = int(options["num_stages"])
    if options["stage"] in (2, 3):
        yield "the pipeline engine takes only stages 0 and 1"
    if case.no_sync:
        yield "the pipeline's schedule decides when gradients are reduced"
    if case.world_size % num_stages:
        yield "num_stages must divide the world size"
    if traits.blocks < num_stages:
        yield "a pipeline needs an nn.Sequential with a block for each stage"
    if traits.tied:
        yield "a pipeline ties only layers that are rewritten as TiedLayerSpec"
    if options["dualpipev"] and case.accumulate < 2 * num_stages:
        yield "DualPipeV needs two micro-batches for each stage"
    if options["stage_recompute"] != "off" and traits.running_stats:
        yield "a recomputed stage would update its running statistics twice"


def _layout_refusals(case: Case, options: Options, traits: ModelTraits) -> Iterator[str]:
    if case.world_size % int(options["zero_hpz_partition_size"]):
        yield "zero_hpz_partition_size must divide the world size"
    if (
        traits.running_stats
        and casts_weights(case, options)
        and options["buffer_dtype"] == "default"
    ):
        yield "batch norm takes no fp32 statistics beside 16-bit weights: buffer_dtype=weights"
    if traits.routed and case.world_size > 1:
        if options["stage"] == 3 and not options["leaf_module"]:
            yield "stage 3 needs leaf_module=true when ranks run different modules"
        # The maintainers' word: https://github.com/deepspeedai/DeepSpeed/issues/2343
        if options["stage"] == 2 or (options["stage"] == 1 and options["overlap_comm"]):
            yield "reducing during the backward pass needs the same modules to run on every rank"
