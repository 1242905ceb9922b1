"""FSDP2's axes, the mesh that each mode runs on, and what it refuses."""

from harness.case import Case, Options, OptionValue
from harness.engines.device_meshes import hybrid_shape, smallest_factor
from harness.workload.traits import ModelTraits

AXES: dict[str, tuple[OptionValue, ...]] = {
    "parallelism": ("fsdp", "hsdp", "tp", "pp"),
    "wrap": ("blocks", "layers", "pairs", "root"),
    "reshard_after_forward": ("auto", True, False, 2),
    "reshard_after_backward": (True, False),
    "set_is_last_backward": (False, True),
    "shard_dim": (0, 1),
    "prefetch": (False, True),
    "offload": (False, True),
    "autocast": (False, True),
    "reduce_dtype": ("param", "fp32"),
    "gradient_division": ("avg", "sum", "factor"),
    "reduce_scatter_unused_params": (False, True),
    "replicate_only": (False, True),
    "defer_all_reduce": (False, True),
    "tp_style": ("colwise", "rowwise"),
    "pp_schedule": ("GPipe", "1F1B", "InterleavedZeroBubble"),
    "scale_grads": (True, False),
}
ONLY_IN_MODE = {
    "replicate_only": "hsdp",
    "defer_all_reduce": "hsdp",
    "tp_style": "tp",
    "pp_schedule": "pp",
    "scale_grads": "pp",
}
BETWEEN_MICRO_BATCHES = ("reshard_after_backward", "set_is_last_backward", "defer_all_reduce")


def mesh_shape(options: Options, world_size: int) -> dict[str, int]:
    split = smallest_factor(world_size)
    return {
        "fsdp": {"shard": world_size},
        "hsdp": hybrid_shape(world_size, bool(options["replicate_only"])),
        "tp": {"shard": world_size // split, "tp": split},
        "pp": {"pp": split, "shard": world_size // split},
    }[str(options["parallelism"])]


def _changed(options: Options, name: str) -> bool:
    return options[name] != AXES[name][0]


def _meaningless(case: Case, options: Options) -> str | None:
    mode = options["parallelism"]
    for name, its_mode in ONLY_IN_MODE.items():
        if mode != its_mode and _changed(options, name):
            return f"{name} needs parallelism={its_mode}"
    for name in BETWEEN_MICRO_BATCHES:
        if _changed(options, name) and (case.accumulate == 1 or mode == "pp"):
            return f"{name} acts between micro-batches that the user's own loop runs"
    if options["defer_all_reduce"] and case.no_sync:
        return "no_sync defers the all-reduce already"
    if options["prefetch"] and options["wrap"] == "root":
        return "a single unit has nothing to prefetch"
    if options["autocast"] and case.precision == "fp32":
        return "autocast needs fp16 or bf16"
    if _changed(options, "reduce_dtype") and (case.precision == "fp32" or options["autocast"]):
        return "fp32 parameters are reduced in fp32 already"
    if mode != "fsdp" and case.world_size == 1:
        return f"parallelism={mode} needs two ranks or more"
    return None


def _pipeline_refusal(case: Case, options: Options, traits: ModelTraits) -> str | None:
    stages = smallest_factor(case.world_size)
    if traits.blocks < stages:
        return "a pipeline needs an nn.Sequential with a block for each stage"
    if traits.tied:
        return "torch's pipeline does not keep weights tied between stages"
    if case.no_sync:
        return "a pipeline stage always holds its reduction back until the last micro-batch"
    if traits.running_stats and case.recompute and case.accumulate > 1:
        return "recomputation updates running statistics again, in an order that the schedule sets"
    if options["pp_schedule"] != "GPipe" and case.accumulate < stages:
        return "this schedule needs at least as many micro-batches as stages"
    return None


def refusal(case: Case, options: Options, traits: ModelTraits) -> str | None:
    if reason := _meaningless(case, options):
        return reason
    if traits.scalar:
        return "fully_shard does not support scalar parameters"
    if traits.routed and options["wrap"] != "root":
        return "every rank must run the same units, so a model that routes needs wrap=root"
    kept_by = options["reshard_after_forward"]
    if not isinstance(kept_by, bool | str):
        shards = mesh_shape(options, case.world_size)["shard"]
        if shards == kept_by or shards % kept_by:
            return "a number for reshard_after_forward must be a proper divisor of the shards"
        if options["parallelism"] == "tp":
            return "FSDP2 does not reshard tensor-parallel parameters to a smaller mesh"
    if options["parallelism"] == "tp" and _changed(options, "shard_dim"):
        return "sharding a later dimension needs even sizes, which tensor parallelism may not leave"
    if options["parallelism"] == "pp":
        return _pipeline_refusal(case, options, traits)
    return None
