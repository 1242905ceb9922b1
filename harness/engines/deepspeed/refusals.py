"""The cases that DeepSpeed rejects by design, and the options that it would ignore."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from harness.case import Case, Options
from harness.engines.deepspeed.options import AXES, casts_weights, uses_bf16_optimizer
from harness.workload.traits import ModelTraits


class _Need(NamedTuple):
    words: str
    met: Callable[[Case, Options], bool]


def _setting(name: str, *values: object, words: str) -> _Need:
    return _Need(words, lambda _, options: options[name] in values)


_ZERO = _setting("stage", 1, 2, 3, words="stage 1, 2 or 3")
_STAGE_1_OR_2 = _setting("stage", 1, 2, words="stage 1 or 2")
_STAGE_3 = _setting("stage", 3, words="stage 3")
_PIPELINE = _setting("pipeline", True, words="pipeline=true")
_NO_PIPELINE = _setting("pipeline", False, words="pipeline=false")
_MEAN = _setting("gradient_allreduce_op", "mean", words="gradient_allreduce_op=mean")
_ACCUMULATION = _Need(
    "accumulation without no_sync", lambda case, _: case.accumulate > 1 and not case.no_sync
)
_16_BITS = _Need("fp16 or bf16", lambda case, _: case.precision != "fp32")
_BF16 = _Need("bf16", lambda case, _: case.precision == "bf16")
_CAST = _Need("16-bit weights", casts_weights)
_ZERO_OPTIMIZER = _Need(
    "ZeRO's optimizer, which BF16_Optimizer replaces in this case",
    lambda case, options: not uses_bf16_optimizer(case, options),
)
_ALL_REDUCE = _Need(
    "reduce_scatter=false in stages 2 and 3",
    lambda _, options: options["stage"] in (0, 1) or not options["reduce_scatter"],
)

# What an option needs in order to leave its default: first of the mode, then of the case.
_NEEDS: dict[str, tuple[_Need, ...]] = {
    "retain_gpu_grad_partition_until_step": (
        _setting("stage", 2, words="stage 2"),
        _CAST,
        _setting("grad_accum_dtype", "fp32", words="grad_accum_dtype=fp32"),
        _setting("offload_optimizer", True, words="offload_optimizer=true"),
    ),
    "immediate_grad_update": (
        _setting("stage", 0, 1, words="stage 0 or 1"),
        _BF16,
        _Need("a case that DeepSpeed gives to BF16_Optimizer", uses_bf16_optimizer),
    ),
    "bf16_optimizer_states": (
        _ZERO,
        _BF16,
        _CAST,
        _ZERO_OPTIMIZER,
        _setting("offload_optimizer", False, words="DeepSpeedCPUAdam to be offloaded"),
    ),
    "prescale_gradients": (_MEAN, _ALL_REDUCE),
    "gradient_predivide_factor": (
        _MEAN,
        _ALL_REDUCE,
        _setting("prescale_gradients", False, words="prescale_gradients=false"),
    ),
    "gradient_allreduce_op": (_setting("stage", 0, 1, 2, words="stage 0, 1 or 2"),),
    "torch_autocast": (_16_BITS,),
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
        (_STAGE_1_OR_2, _ZERO_OPTIMIZER),
    ),
    **dict.fromkeys(("boundary", "backward"), (_NO_PIPELINE,)),
    "tells_accumulation": (
        _NO_PIPELINE,
        _ACCUMULATION,
        _setting("boundary", "counted", "manual", words="boundary=counted or manual"),
    ),
    "forwards_first": (_NO_PIPELINE, _ACCUMULATION),
    "forward": (
        _NO_PIPELINE,
        _setting("stage", 0, 1, 2, words="stage 0, 1 or 2"),
        _setting("torch_autocast", False, words="torch_autocast=false, which the engine applies"),
        _setting("backward", "engine", "undivided", words="the engine's own backward"),
    ),
    **dict.fromkeys(("num_stages", "dualpipev", "stage_recompute"), (_PIPELINE,)),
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
        (_STAGE_3,),
    ),
}


def refusals(case: Case, options: Options, traits: ModelTraits) -> Iterator[str]:
    for name, needs in _NEEDS.items():
        # A config file may hold what DeepSpeed ignores, and DeepSpeed says what it rejects.
        if case.options.get(name, AXES[name][0]) != AXES[name][0]:
            for need in needs:
                if not need.met(case, options):
                    yield f"{name} needs {need.words}"
    if options["pipeline"]:
        yield from _pipeline_refusals(case, options, traits)
    else:
        yield from _loop_refusals(case, options)
    yield from _layout_refusals(case, options, traits)


def _loop_refusals(case: Case, options: Options) -> Iterator[str]:
    stage, boundary = options["stage"], options["boundary"]
    has_zero_optimizer = stage != 0 and not uses_bf16_optimizer(case, options)
    if case.no_sync and stage in (2, 3):
        yield "no_sync cannot hold back gradients that stages 2 and 3 partition"
    if case.no_sync and boundary != "counted":
        yield "no_sync is a way of its own to end an accumulation, so it takes no other boundary"
    if boundary == "coalesced" and not has_zero_optimizer:
        yield "coalesce_grad_reduction needs ZeRO's optimizer"
    if boundary == "unmanaged" and stage == 1 and options["overlap_comm"]:
        yield "unmanaged accumulation overlaps communication only in stages 2 and 3"
    reduces_each_pass = boundary == "counted" and not options["tells_accumulation"]
    if reduces_each_pass and stage == 0 and options["gradient_allreduce_op"] == "sum":
        yield "every boundary would sum the gradient so far over the ranks again"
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
        yield "running statistics beside 16-bit weights need buffer_dtype=weights"
    out_of_turn = options["pipeline"] or options["forwards_first"]
    if out_of_turn and case.recompute and case.accumulate > 1 and traits.running_stats:
        yield "recomputing out of turn changes the order of running averages"
    in_hooks = options["stage"] == 2 or (options["stage"] == 1 and options["overlap_comm"])
    if in_hooks and case.recompute and traits.reentrant and traits.reused:
        yield "reducing during the backward pass asserts that each gradient arrives once"
    if traits.routed and case.world_size > 1:
        if options["stage"] == 3 and not options["leaf_module"]:
            yield "stage 3 needs leaf_module=true when ranks run different modules"
        # The maintainers' word: https://github.com/deepspeedai/DeepSpeed/issues/2343
        if in_hooks:
            yield "reducing during the backward pass needs the same modules to run on every rank"
