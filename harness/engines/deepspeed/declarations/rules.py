"""The cases that DeepSpeed rejects by design, and the options that it would ignore."""

from harness.engines.deepspeed.declarations.options import WARMUPS
from harness.engines.rules import Rule, Written, needs

_Need = tuple[str, Written]


def _set(name: str, value: str | bool) -> _Need:
    return f"{name}={str(value).lower()}", {name: value}


def _one_of(name: str, *values: str) -> _Need:
    return f"{name}={' or '.join(values)}", {name: values}


_ZERO = "stage 1, 2 or 3", {"stage": (1, 2, 3)}
_NOT_STAGE_3 = "stage 0, 1 or 2", {"stage": (0, 1, 2)}
_NO_PIPELINE = _set("pipeline", False)
_MEAN = _set("gradient_allreduce_op", "mean")
_ACCUMULATION = "accumulation without no_sync", {"accumulates": True, "no_sync": False}
_BF16 = "bf16", {"precision": "bf16"}
_CAST = "16-bit weights", {"casts_weights": True}
_ZERO_OPTIMIZER = (
    "ZeRO's optimizer, which BF16_Optimizer replaces in this case",
    {"uses_bf16_optimizer": False},
)
_ALL_REDUCE: _Need = (
    "reduce_scatter=false in stages 2 and 3",
    [{"stage": (0, 1)}, {"reduce_scatter": False}],
)

# What an option needs in order to leave its default: first of the mode, then of the case.
_NEEDS: dict[str, tuple[_Need, ...]] = {
    "retain_gpu_grad_partition_until_step": (
        ("stage 2", {"stage": 2}),
        _CAST,
        _set("grad_accum_dtype", "fp32"),
        _set("offload_optimizer", True),
    ),
    "immediate_grad_update": (
        ("stage 0 or 1", {"stage": (0, 1)}),
        _BF16,
        ("a case that DeepSpeed gives to BF16_Optimizer", {"uses_bf16_optimizer": True}),
    ),
    "bf16_optimizer_states": (
        _ZERO,
        _BF16,
        _CAST,
        _ZERO_OPTIMIZER,
        ("DeepSpeedCPUAdam to be offloaded", {"offload_optimizer": False}),
    ),
    "prescale_gradients": (_MEAN, _ALL_REDUCE),
    "gradient_predivide_factor": (_MEAN, _ALL_REDUCE, _set("prescale_gradients", False)),
    "gradient_allreduce_op": (_NOT_STAGE_3,),
    "torch_autocast": (("fp16 or bf16", {"precision": ("fp16", "bf16")}),),
    "grad_accum_dtype": (_ZERO, _CAST),
    "communication_data_type": (_CAST,),
    "buffer_dtype": (_CAST,),
    "offload_optimizer": (_ZERO,),
    "overlap_comm": (_ZERO, _NO_PIPELINE, _ZERO_OPTIMIZER),
    **dict.fromkeys(
        ("reduce_bucket_size", "reduce_scatter", "contiguous_gradients"), (_ZERO, _ZERO_OPTIMIZER)
    ),
    **dict.fromkeys(
        ("use_multi_rank_bucket_allreduce", "round_robin_gradients", "parameter_alignment"),
        (("stage 1 or 2", {"stage": (1, 2)}), _ZERO_OPTIMIZER),
    ),
    **dict.fromkeys(("boundary", "backward"), (_NO_PIPELINE,)),
    "tells_accumulation": (
        _NO_PIPELINE,
        _ACCUMULATION,
        _one_of("boundary", "counted", "manual"),
    ),
    "forwards_first": (_NO_PIPELINE, _ACCUMULATION),
    "forward": (
        _NO_PIPELINE,
        _NOT_STAGE_3,
        ("torch_autocast=false, which the engine applies", {"torch_autocast": False}),
        ("the engine's own backward", {"backward": ("engine", "undivided")}),
    ),
    **dict.fromkeys(("num_stages", "dualpipev", "stage_recompute"), (_set("pipeline", True),)),
    **dict.fromkeys(
        (
            "offload_param",
            "zero_hpz_partition_size",
            "sub_group_size",
            "param_persistence_threshold",
            "prefetch_bucket_size",
            "max_reuse_distance",
            "fetch",
            "memory_efficient_linear",
            "leaf_module",
        ),
        (("stage 3", {"stage": 3}),),
    ),
    "torch_adam": (
        ("optimizer_type=Adam, AdamW or Muon", {"optimizer_type": ("Adam", "AdamW", "Muon")}),
    ),
    "ns_method": (("optimizer_type=Muon", {"optimizer_type": "Muon"}),),
    "warmup_type": (("a scheduler_type that warms up", {"scheduler_type": WARMUPS}),),
    "warmup_max_lr": (_one_of("scheduler_type", "WarmupLR", "WarmupDecayLR"),),
    "staircase": (_one_of("scheduler_type", "OneCycle", "LRRangeTest"),),
}
# What --optimizer must say. Muon takes it for the Adam beside it, and Adagrad passes over it.
_ALGORITHMS = {
    "Adam": ("adamw", "adam"),
    "AdamW": ("adamw",),
    "SGD": ("sgd",),
    "Adagrad": ("adamw", "adam", "sgd"),
    "Muon": ("adamw", "adam"),
}
_MUON = {"optimizer_type": "Muon"}
_OF_THE_OPTIMIZER = (
    *(
        Rule(
            f"optimizer_type={name} needs --optimizer {' or '.join(kinds)}",
            {"optimizer_type": name},
            unless={"optimizer": kinds},
        )
        for name, kinds in _ALGORITHMS.items()
    ),
    Rule(
        "the loose judge knows only Adam and SGD",
        {"judge": "loose", "optimizer_type": ("Adagrad", "Muon")},
    ),
    Rule(
        "Muon in stage 3 needs reduce_scatter=false", {**_MUON, "stage": 3, "reduce_scatter": True}
    ),
    Rule(
        "Muon under BF16_Optimizer needs fp32 accumulation, which stage 0 lacks",
        {**_MUON, "stage": 0, "uses_bf16_optimizer": True},
    ),
)

_OF_THE_LOOP: dict[str, Written] = {
    "no_sync cannot hold back gradients that stages 2 and 3 partition": {
        "no_sync": True,
        "stage": (2, 3),
    },
    "no_sync is a way of its own to end an accumulation, so it takes no other boundary": {
        "no_sync": True,
        "boundary": ("manual", "unmanaged", "coalesced"),
    },
    "coalesce_grad_reduction needs ZeRO's optimizer": [
        {"boundary": "coalesced", "stage": 0},
        {"boundary": "coalesced", "uses_bf16_optimizer": True},
    ],
    "unmanaged accumulation overlaps communication only in stages 2 and 3": {
        "boundary": "unmanaged",
        "stage": 1,
        "overlap_comm": True,
    },
    "every boundary would sum the gradient so far over the ranks again": {
        "boundary": "counted",
        "tells_accumulation": False,
        "stage": 0,
        "gradient_allreduce_op": "sum",
    },
    "stage 0 has no Tensor.backward": {"backward": "tensor", "stage": 0},
}
_OF_THE_PIPELINE: dict[str, Written] = {
    "the pipeline engine takes only stages 0 and 1": {"stage": (2, 3)},
    "the pipeline's schedule decides when gradients are reduced": {"no_sync": True},
    "num_stages must divide the world size": {"stages_divide_the_world": False},
    "a pipeline needs an nn.Sequential with a block for each stage": {"blocks_fill_stages": False},
    "a pipeline ties only layers that are rewritten as TiedLayerSpec": {"tied": True},
    "DualPipeV needs two micro-batches for each stage": {
        "dualpipev": True,
        "micro_batches_fill_stages_twice": False,
    },
    "a recomputed stage would update its running statistics twice": {
        "stage_recompute": ("reentrant", "non_reentrant"),
        "running_stats": True,
    },
}
_RECOMPUTED_STATISTICS = {"recompute": True, "accumulates": True, "running_stats": True}

RULES = (
    *(rule for name, own in _NEEDS.items() for need in own for rule in needs(name, *need)),
    *(Rule(reason, when, unless={"pipeline": True}) for reason, when in _OF_THE_LOOP.items()),
    *(Rule(reason, when, unless={"pipeline": False}) for reason, when in _OF_THE_PIPELINE.items()),
    *_OF_THE_OPTIMIZER,
    Rule("zero_hpz_partition_size must divide the world size", {"hpz_divides_the_world": False}),
    Rule(
        "running statistics beside 16-bit weights need buffer_dtype=weights",
        {"running_stats": True, "casts_weights": True, "buffer_dtype": "default"},
    ),
    Rule(
        "recomputing out of turn changes the order of running averages",
        [{**_RECOMPUTED_STATISTICS, name: True} for name in ("pipeline", "forwards_first")],
    ),
    Rule(
        "reducing during the backward pass asserts that each gradient arrives once",
        {"reduces_in_hooks": True, "recomputes_reentrantly": True, "reused": True},
    ),
    Rule(
        "stage 3 needs leaf_module=true when ranks run different modules",
        {"routed": True, "stage": 3, "leaf_module": False},
        unless={"world_size": 1},
    ),
    # The maintainers' word: https://github.com/deepspeedai/DeepSpeed/issues/2343
    Rule(
        "reducing during the backward pass needs the same modules to run on every rank",
        {"routed": True, "reduces_in_hooks": True},
        unless={"world_size": 1},
    ),
)
