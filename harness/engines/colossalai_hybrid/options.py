"""The plugin's options: their values, the layout that they ask for, and what it refuses."""

from collections.abc import Mapping
from typing import NamedTuple

from harness.case import Case, Options, OptionValue
from harness.workload.traits import ModelTraits

AXES: Mapping[str, tuple[OptionValue, ...]] = {
    "parallel": ("tp", "pp", "sp", "tp_pp"),
    "zero": (False, True),
    # With the plugin's own 64, all of a small vocabulary lies on the first tensor-parallel rank.
    "make_vocab_size_divisible_by": (1, 64),
    "parallel_output": (True, False),
    "enable_sequence_parallelism": (False, True),
    "sequence_parallelism_mode": ("split_gather", "ring", "all_to_all"),
    "enable_flash_attention": (False, True),
    "pp_size": (2, 3),
    "pp_style": ("1f1b", "interleaved", "zbv"),
    "enable_metadata_cache": (True, False),
    "overlap_p2p": (True, False),
    "dp_outside": (True, False),
    "mend_evaluation": (True, False),
    "gradient_as_bucket_view": (False, True),
    "zero_stage": (1, 2),
    "overlap_communication": (True, False),
    "overlap_allgather": (False, True),
    "cpu_offload": (False, True),
    "communication_dtype": ("param", "fp32"),
}
ZERO_OPTIONS = (
    "zero_stage",
    "overlap_communication",
    "overlap_allgather",
    "cpu_offload",
    "communication_dtype",
)
PIPELINE_OPTIONS = (
    "pp_size",
    "pp_style",
    "enable_metadata_cache",
    "dp_outside",
    "mend_evaluation",
    "enable_sequence_parallelism",
)

# Two ranks divide the attention heads of any model, grouped-query ones too.
RANKS_PER_LAYER = 2
# Under no_sync a step is two runs of the pipeline, of which only the second reduces.
RUNS_UNDER_NO_SYNC = 2

# The transformers families in shardformer/policies/auto_policy.py.
FAMILIES_WITH_A_POLICY = frozenset(
    {"bert", "blip_2", "bloom", "cohere", "falcon", "gpt2", "gptj", "llama"}
    | {"mistral", "mixtral", "opt", "qwen2", "sam", "t5", "vit", "whisper"}
)
FAMILIES_WITHOUT_ALL_TO_ALL = frozenset({"bert", "gpt2"})


class Grid(NamedTuple):
    """How many ranks share one replica of the model, along each axis."""

    tp: int
    pp: int
    sp: int  # above 1 only for all_to_all: the other modes run on the tensor-parallel ranks
    sequence_mode: str | None

    @classmethod
    def of(cls, options: Options) -> "Grid":
        parts = str(options["parallel"]).split("_")
        splits_sequence = "sp" in parts or options["enable_sequence_parallelism"]
        mode = str(options["sequence_parallelism_mode"]) if splits_sequence else None
        return cls(
            tp=RANKS_PER_LAYER if "tp" in parts or mode in ("split_gather", "ring") else 1,
            pp=int(options["pp_size"]) if "pp" in parts else 1,
            sp=RANKS_PER_LAYER if mode == "all_to_all" else 1,
            sequence_mode=mode,
        )


def pipeline_runs(case: Case) -> int:
    return RUNS_UNDER_NO_SYNC if case.no_sync else 1


def refusal(case: Case, options: Options, traits: ModelTraits) -> str | None:
    path = traits.class_name.split(".")
    if path[:2] != ["transformers", "models"] or path[2] not in FAMILIES_WITH_A_POLICY:
        return "Shardformer has no policy for this class of model"
    grid = Grid.of(options)
    if case.world_size % (grid.tp * grid.pp * grid.sp):
        return "the world size must be a multiple of the ranks that one replica takes"
    if grid.sp > 1 and path[2] in FAMILIES_WITHOUT_ALL_TO_ALL:
        return "the policy for this model asserts that the mode is not all_to_all"
    if options["zero"] and case.precision == "fp32":
        return "the plugin asserts that ZeRO runs in fp16 or bf16"
    if options["zero"] and options["zero_stage"] == 2 and (case.no_sync or grid.pp > 1):
        return "the plugin asserts that ZeRO stage 2 runs without no_sync and without a pipeline"
    if grid.pp > 1 and (reason := _pipeline_refusal(case, options, grid)):
        return reason
    return _meaningless_option(options, grid)


def _pipeline_refusal(case: Case, options: Options, grid: Grid) -> str | None:
    if options["parallel"] == "pp" and grid.tp > 1:
        return "split_gather and ring join a pipeline under parallel=tp_pp"
    if options["parallel"] == "tp_pp" and grid.sp > 1:
        return "all_to_all joins a pipeline under parallel=pp"
    micro_batches, left_over = divmod(case.accumulate, pipeline_runs(case))
    if left_over or micro_batches < grid.pp:
        return "a pipeline needs a micro-batch for each stage, two under no_sync: accumulate more"
    if options["pp_style"] != "1f1b" and micro_batches % grid.pp:
        return "interleaved and zbv assert that the stages divide the micro-batches"
    return None


def _meaningless_option(options: Options, grid: Grid) -> str | None:
    needs = (
        (ZERO_OPTIONS, options["zero"], "zero=true"),
        (PIPELINE_OPTIONS, grid.pp > 1, "a pipeline"),
        (("overlap_p2p",), options["pp_style"] == "interleaved", "pp_style=interleaved"),
        (("parallel_output",), grid.tp * grid.sp > 1, "tensor or sequence parallelism"),
        (("gradient_as_bucket_view",), grid.pp == 1 and not options["zero"], "DDP as the reducer"),
        (
            ("sequence_parallelism_mode", "enable_flash_attention"),
            grid.sequence_mode is not None,
            "sequence parallelism",
        ),
    )
    for names, met, need in needs:
        for name in () if met else names:
            if options[name] != AXES[name][0]:
                return f"{name} is an option only with {need}"
    return None
