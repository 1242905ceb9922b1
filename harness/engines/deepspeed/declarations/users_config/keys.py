"""The keys of a DeepSpeed config that the harness must know of. All others pass as they are."""

ZERO = "zero_optimization"

BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
USUAL = (
    ZERO, "fp16", "bf16", "bfloat16", "torch_autocast", "optimizer", *BATCH_SIZES,
    "gradient_accumulation_steps", "gradient_clipping", "steps_per_print",
)  # fmt: skip
LOSS_SCALING = tuple(
    f"fp16.{name}"
    for name in (
        "loss_scale", "initial_scale_power", "loss_scale_window",
        "hysteresis", "consecutive_hysteresis", "min_loss_scale",
    )
)  # fmt: skip
PLAIN = ("Adam", "AdamW", "SGD")  # the optimizers that --optimizer can name
# With these values of its parameters, it is another algorithm.
OPTIMIZER_VARIANTS = {
    **dict.fromkeys(("amsgrad", "nesterov", "maximize", "per_head_muon"), True),
    "bias_correction": False,
}
# By the adapter's option: its key, its type, and the optimizers that read it.
OPTIMIZER_OPTIONS: dict[str, tuple[str, type, tuple[str, ...]]] = {
    "torch_adam": ("optimizer.params.torch_adam", bool, ("Adam", "AdamW", "Muon")),
    "ns_method": ("optimizer.params.ns_method", str, ("Muon",)),
}
DTYPE_NAMES = {
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "bfp16"), "bf16"),
}

# The tables below go by the adapter's option. This one has each option's oldest key.
OFFLOADS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}
SWITCHES = {
    "torch_autocast": "torch_autocast.enabled",
    "prescale_gradients": "prescale_gradients",
    **{name: f"bf16.{name}" for name in ("bf16_optimizer_states", "immediate_grad_update")},
    **{
        name: f"{ZERO}.{name}"
        for name in (
            "reduce_scatter", "contiguous_gradients", "overlap_comm", "memory_efficient_linear",
            "use_multi_rank_bucket_allreduce", "round_robin_gradients", "parameter_alignment",
            "retain_gpu_grad_partition_until_step",
        )
    },
}  # fmt: skip
VALUES: dict[str, tuple[str, type]] = {
    "gradient_predivide_factor": ("gradient_predivide_factor", float),
    "gradient_allreduce_op": ("gradient_allreduce_op", str),
}
DTYPES = {
    "communication_data_type": "communication_data_type",
    "grad_accum_dtype": "data_types.grad_accum_dtype",
    "buffer_dtype": "data_types.buffer_dtype",
}
# An option's value, and the setting of a switch that means it.
CHOICES = {
    ("boundary", "unmanaged"): ("managed_gradient_accumulation", False),
    ("fetch", "sequential"): (f"{ZERO}.stage3_allgather_sequential", True),
    ("fetch", "all_reduce"): (f"{ZERO}.stage3_use_all_reduce_for_fetch_params", True),
}
# The key within ZeRO's section, and the stages that read it.
SIZES = {
    "reduce_bucket_size": ("reduce_bucket_size", (1, 2, 3)),
    "allgather_bucket_size": ("allgather_bucket_size", (1, 2)),
    "sub_group_size": ("sub_group_size", (3,)),
    **{
        name: (f"stage3_{name}", (3,))
        for name in (
            "prefetch_bucket_size", "param_persistence_threshold",
            "max_live_parameters", "max_reuse_distance",
        )
    },
}  # fmt: skip

# Their settings must fit the user's own number of ranks.
OF_THE_LAUNCH = ("elasticity", "autotuning", "sequence_parallel_size", "data_parallel_size")
OWN_OPTIMIZER = "steps in a way that the adapter cannot read"
_NAMES_BY_REASON = {
    "writes files, or reports to a service": (
        "tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "nebula",
        "datastates", "checkpoint.writer",
    ),
    "belongs to the launcher, or to other hardware": (
        "autotuning", "elasticity", "aio", "compile", "amp",
        "checkpoint.load_universal", "checkpoint.use_node_local_storage",
    ),
    "departs from DDP on purpose": (
        "compression_training", "progressive_layer_drop", "curriculum_learning",
        "data_efficiency", "quantize_training", "weight_quantization", "eigenvalue",
        *(f"{ZERO}.zero_quantized_{part}" for part in ("weights", "gradients")),
        f"{ZERO}.zero_quantized_nontrainable_weights", f"{ZERO}.zeropp_loco_param",
        f"{ZERO}.zenflow",
    ),
    OWN_OPTIMIZER: (
        "fp16.fp16_master_weights_and_grads", f"{ZERO}.reflow",
        f"{ZERO}.offload_optimizer.ratio", f"{ZERO}.offload_optimizer.super_offload",
    ),
    "lays the model out in a way that the adapter cannot read": (
        "tensor_parallel", "expert_parallel", "sequence_parallel_size", "data_parallel_size",
        f"{ZERO}.mics_shard_size", f"{ZERO}.mics_hierarchical_params_gather", "hybrid_engine",
    ),
}  # fmt: skip
LEFT_OUT = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names}
# The values with which leaving a key out changes nothing, where that is not only false and 0.
OFF = {
    f"{ZERO}.offload_optimizer.ratio": (1,),
    f"{ZERO}.mics_shard_size": (-1, 0),
    "sequence_parallel_size": (1,),
}
