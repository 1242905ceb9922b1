"""HybridParallelPlugin: tensor, pipeline and sequence parallelism, and ZeRO."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.case import Case, Options
from harness.engines.colossalai.declarations.booster import Booster
from harness.engines.rules import Rule, needs
from harness.workload.traits import ModelTraits

ZERO_OPTIONS = (
    "zero_stage",
    "overlap_communication", "overlap_allgather", "cpu_offload", "communication_dtype",
)  # fmt: skip
PIPELINE_OPTIONS = (
    "pp_size", "pp_style", "enable_metadata_cache", "dp_outside", "mend_evaluation",
    "enable_sequence_parallelism",
)  # fmt: skip

# Two ranks divide the attention heads of any model, grouped-query ones too.
RANKS_PER_LAYER = 2
# Under no_sync a step is two runs of the pipeline, of which only the second reduces.
RUNS_UNDER_NO_SYNC = 2

# The transformers families in shardformer/policies/auto_policy.py.
FAMILIES_WITH_A_POLICY = (
    "bert", "blip_2", "bloom", "cohere", "falcon", "gpt2", "gptj", "llama",
    "mistral", "mixtral", "opt", "qwen2", "sam", "t5", "vit", "whisper",
)  # fmt: skip
PIPELINE = {"parallel": ("pp", "tp_pp")}
_ALL_TO_ALL = {"sequence_mode": "all_to_all"}
SPLIT_SEQUENCES = {"sequence_mode": ("split_gather", "ring", "all_to_all")}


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


def family_of(traits: ModelTraits) -> str | None:
    """Such as gpt2, if the model's class is one of transformers'."""
    path = traits.class_name.split(".")
    return path[2] if path[:2] == ["transformers", "models"] else None


def pipeline_runs(case: Case) -> int:
    return RUNS_UNDER_NO_SYNC if case.no_sync else 1


class ColossalHybrid(Booster):
    name = "colossalai-hybrid"
    inits = ("lazy", "lazy_loaded")
    axes = {
        "parallel": ("tp", "pp", "sp", "tp_pp"),
        "zero": (False, True),
        # With the plugin's own 64, a whole small vocabulary is on the first tensor-parallel rank.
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
    beyond_the_arrays = {"parallel": ("ep",)}  # by which the ledger names the MoE plugin
    mode_axes = ("parallel", "zero", "zero_stage")
    pinned = (
        # What is tried singly steps round this case's bug, by flash attention.
        Case(
            model="llama",
            model_config=("attn_implementation=sdpa",),
            engine="colossalai-hybrid",
            options={"parallel": "sp", "zero": False, "zero_stage": 1},
        ),
        Case(
            model="llama",
            engine="colossalai-hybrid",
            options={
                "parallel": "tp_pp",
                "zero": True,
                "enable_sequence_parallelism": True,
                "enable_flash_attention": True,
                "pp_style": "zbv",
                "overlap_allgather": True,
            },
            precision="bf16",
            world_size=4,
            accumulate=4,
        ),
        Case(
            model="llama",
            engine="colossalai-hybrid",
            options={
                "parallel": "tp_pp",
                "zero": True,
                "enable_sequence_parallelism": True,
                "enable_flash_attention": True,
                "pp_style": "zbv",
            },
            precision="bf16",
            world_size=4,
            accumulate=2,
            recompute=True,
            two_groups=True,
        ),
    )
    rules = (
        Rule("only `shardcheck compare` runs the MoE plugin", {"parallel": "ep"}),
        Rule(
            "Shardformer has no policy for this class of model",
            unless={"family": FAMILIES_WITH_A_POLICY},
        ),
        Rule(
            "the world size must be a multiple of the ranks that one replica takes",
            {"replicas_fill_the_world": False},
        ),
        Rule(
            "the policy for this model asserts that the mode is not all_to_all",
            {**_ALL_TO_ALL, "family": ("bert", "gpt2")},
        ),
        Rule(
            "the policy for this model refuses sequence parallelism in a pipeline",
            {"enable_sequence_parallelism": True, "family": "mixtral"},
        ),
        Rule(
            "the plugin asserts that ZeRO runs in fp16 or bf16", {"zero": True, "precision": "fp32"}
        ),
        Rule(
            "the plugin asserts that ZeRO stage 2 runs without no_sync and without a pipeline",
            [{"zero": True, "zero_stage": 2, **way} for way in ({"no_sync": True}, PIPELINE)],
        ),
        Rule(
            "split_gather and ring join a pipeline under parallel=tp_pp",
            {"parallel": "pp", "sequence_mode": ("split_gather", "ring")},
        ),
        Rule("all_to_all joins a pipeline under parallel=pp", {**_ALL_TO_ALL, "parallel": "tp_pp"}),
        Rule(
            "a pipeline needs a micro-batch for each stage, two under no_sync: accumulate more",
            {**PIPELINE, "micro_batches_fill_stages": False},
        ),
        Rule(
            "interleaved and zbv assert that the stages divide the micro-batches",
            {**PIPELINE, "stages_divide_micro_batches": False},
            option="pp_style",
        ),
        *needs(ZERO_OPTIONS, "zero=true", {"zero": True}),
        *needs(PIPELINE_OPTIONS, "a pipeline", PIPELINE),
        *needs("overlap_p2p", "pp_style=interleaved", {"pp_style": "interleaved"}),
        *needs(
            "parallel_output",
            "tensor or sequence parallelism",
            [{"parallel": ("tp", "tp_pp")}, SPLIT_SEQUENCES],
        ),
        *needs(
            "gradient_as_bucket_view",
            "DDP as the reducer",
            {"parallel": ("tp", "sp"), "zero": False},
        ),
        *needs(
            ("sequence_parallelism_mode", "enable_flash_attention"),
            "sequence parallelism",
            SPLIT_SEQUENCES,
        ),
    )

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        facts = super().facts(case, traits)
        grid = Grid.of(facts)
        micro_batches, left_over = divmod(case.accumulate, pipeline_runs(case))
        facts["family"] = family_of(traits)
        facts["sequence_mode"] = grid.sequence_mode
        facts["replicas_fill_the_world"] = case.world_size % (grid.tp * grid.pp * grid.sp) == 0
        facts["micro_batches_fill_stages"] = not left_over and micro_batches >= grid.pp
        facts["stages_divide_micro_batches"] = micro_batches % grid.pp == 0
        return facts

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        given, own = list(super().help(case, traits)), cls.options_of(case)
        if own["mend_evaluation"] and "pp" in str(own["parallel"]) and case.evaluates:
            if own["pp_style"] == "zbv":
                given.append("its pipeline made no evaluation pass")
            else:
                given.append("its pipeline evaluated under no_sync")
        return given

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        options = cls.options_of(case)
        return int(options["zero_stage"]) if options["zero"] else 0
