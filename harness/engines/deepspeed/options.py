"""DeepSpeed's options, and the recipe that it promises under them."""

from dataclasses import replace

import torch

from harness.case import Case, Options, OptionValue
from harness.engines.recipe import DTYPES, Recipe

# The smallest model has biases on both sides of this many elements.
BIAS_SIZED = 12

AXES: dict[str, tuple[OptionValue, ...]] = {
    "stage": (1, 2, 3, 0),
    "pipeline": (False, True),
    # How a step is driven.
    "boundary": ("counted", "manual", "unmanaged", "coalesced"),
    "backward": ("engine", "undivided", "tensor"),
    "tells_accumulation": (True, False),
    "forwards_first": (False, True),
    "forward": ("engine", "module"),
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
    "reduce_bucket_size": ("small", "large"),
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
    "sub_group_size": ("small", "large"),
    "param_persistence_threshold": (0, BIAS_SIZED),
    "prefetch_bucket_size": ("small", "none", "large"),
    "max_reuse_distance": ("none", "large"),
    "fetch": ("coalesced", "sequential", "all_reduce"),
    "memory_efficient_linear": (True, False),
    "leaf_module": (False, True),
    # The pipeline.
    "num_stages": (2, 3, 1),
    "dualpipev": (False, True),
    "stage_recompute": ("off", "reentrant", "non_reentrant"),
}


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
    # Only a user's config switches this off, and only the optimizer of stages 1 and 2 reads it.
    unchecked = (
        not options.get("check_grad_overflow", True)
        and options["stage"] in (1, 2)
        and not uses_bf16_optimizer(case, options)
    )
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
        skips_nonfinite=not (unwrapped or unchecked) or case.precision == "fp16",
        schedules_skipped_steps=unwrapped,
    )


def with_cast_buffers(case: Case) -> Case:
    """Unless the user has said what dtype they are to have."""
    config, cast = case.engine_config, {"buffer_dtype": "weights"}
    if "buffer_dtype" in {**(config.options if config else {}), **case.options}:
        return case
    if not config:
        return replace(case, options={**case.options, **cast})
    changes = (
        *config.changes,
        f"data_types.buffer_dtype: {case.precision}, for running statistics",
    )
    config = replace(config, options={**config.options, **cast}, changes=changes)
    return replace(case, engine_config=config)
