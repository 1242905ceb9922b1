"""DeepSpeed's options, and what follows from them."""

from dataclasses import replace

from harness.case import Case, Options, OptionValue

# The smallest model has biases on both sides of this many elements.
BIAS_SIZED = 12
# A fifth of the model fills several buckets, and in a small model some tensors outgrow one.
SHARES_OF_MODEL = {"none": 0.0, "small": 0.2, "large": 2.0}

WARMUPS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
# A client's is torch's, and is handed to `initialize`.
BUILT_FROM_CONFIG: dict[str, tuple[OptionValue, ...]] = {
    "optimizer_type": ("client", "Adam", "AdamW", "SGD", "Adagrad", "Muon"),
    "torch_adam": (False, True),
    "ns_method": ("gram", "standard"),
    "scheduler_type": ("client", *WARMUPS, "OneCycle", "LRRangeTest"),
    "warmup_type": ("log", "linear"),
    "warmup_max_lr": ("given", "inherited"),
    "staircase": (False, True),
}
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
    **BUILT_FROM_CONFIG,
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


def is_unwrapped(case: Case, options: Options) -> bool:
    return options["stage"] == 0 and not casts_weights(case, options)


def skips_nonfinite(case: Case, options: Options) -> bool:
    """Each of DeepSpeed's optimizer wrappers does. A bare one has torch's GradScaler, in fp16."""
    # Only a user's config switches this off, and only the optimizer of stages 1 and 2 reads it.
    unchecked = (
        not options.get("check_grad_overflow", True)
        and options["stage"] in (1, 2)
        and not uses_bf16_optimizer(case, options)
    )
    return not (is_unwrapped(case, options) or unchecked) or case.precision == "fp16"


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
