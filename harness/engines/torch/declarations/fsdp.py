"""The first FullyShardedDataParallel, which shards flat parameters."""

from collections.abc import Sequence

from harness.case import Case
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule, needs
from harness.engines.torch.declarations.ddp import Torch
from harness.workload.traits import ModelTraits

SAME_UNITS = Rule(
    "every rank must run the same units, so a model that routes needs wrap=root",
    {"routed": True},
    unless={"wrap": "root"},
)
FROZEN_APART = Rule(
    "without use_orig_params, frozen weights need their own units: wrap=layers",
    {"frozen": True},
    unless=[{"wrap": "layers"}, {"use_orig_params": True}],
)
DTYPES_APART = Rule(
    "a unit holds one dtype, so 16-bit frozen weights need their own: wrap=layers",
    {"mixed_dtypes": True},
    unless={"wrap": "layers"},
)
OFFLOADED_SUMS = Rule(
    "with CPU offload, FSDP accumulates gradients only under no_sync",
    [
        {"cpu_offload": True, "recomputes_reentrantly": True},
        {"cpu_offload": True, "accumulates": True, "no_sync": False},
    ],
)
AUTOCAST_IN_16_BITS = needs("autocast", "fp16 or bf16", {"precision": ("fp16", "bf16")})


def batch_norm_help(case: Case, traits: ModelTraits, casts_units: bool) -> list[str]:
    if casts_units and traits.running_stats and not case.unmended:
        return ["batch norm was cast like the other layers, where FSDP would leave it in fp32"]
    return []


def distributed_checkpoint_offer(case: Case, traits: ModelTraits) -> CheckpointOffer:
    return CheckpointOffer(
        # safetensors refuses to put two names of one tensor into one file.
        forms=("full",) if traits.tied else ("full", "safetensors"),
        after_skip=case.precision == "fp16",
        from_torch=True,
        other_world_size=True,
        generators=True,
    )


class FSDP(Torch):
    name = "fsdp"
    axes = {
        "sharding_strategy": ("full_shard", "shard_grad_op", "hybrid_shard"),
        "use_orig_params": (True, False),
        "wrap": ("blocks", "layers", "size", "root"),
        "cpu_offload": (False, True),
        "backward_prefetch": ("pre", "post", "none"),
        "forward_prefetch": (False, True),
        "limit_all_gathers": (True, False),
        "autocast": (False, True),
        "reduce_dtype": ("param", "fp32"),
        "buffer_dtype": ("param", "fp32"),
        "replicate_only": (False, True),
        "hybrid_zero2": (False, True),
    }
    mode_axes = ("sharding_strategy",)
    inits = ("lazy", "lazy_loaded")
    smoke_variants = ({"sharding_strategy": "hybrid_shard", "hybrid_zero2": True},)
    pinned = (
        Case(
            model="t5",
            engine=name,
            options={"sharding_strategy": "full_shard", "wrap": "layers"},
            precision="bf16",
        ),
        Case(
            model="gpt2",
            engine=name,
            options={"sharding_strategy": "full_shard"},
            precision="bf16",
            world_size=1,
            accumulate=2,
            no_sync=True,
        ),
    )
    rules = (
        *needs(
            "hybrid_zero2", "sharding_strategy=hybrid_shard", {"sharding_strategy": "hybrid_shard"}
        ),
        Rule(
            "replicate_only leaves no gathered weights to keep after the forward pass",
            [{"sharding_strategy": "shard_grad_op"}, {"hybrid_zero2": True}],
            option="replicate_only",
        ),
        *AUTOCAST_IN_16_BITS,
        *(
            Rule(
                f"{name} is that of the fp32 parameters already",
                [{"precision": "fp32"}, {"autocast": True}],
                option=name,
            )
            for name in ("reduce_dtype", "buffer_dtype")
        ),
        Rule("FSDP does not support scalar parameters", {"scalar": True}),
        SAME_UNITS,
        Rule(
            "batch norm needs its statistics in the dtype of its weights",
            {"running_stats": True, "buffer_dtype": "fp32"},
        ),
        # The rest are from the Limitations of FullyShardedDataParallel's docs.
        Rule(
            "the size-based policy may part tied weights, which must share a unit",
            {"tied": True, "wrap": "size"},
        ),
        OFFLOADED_SUMS,
        Rule(
            "parameter groups need use_orig_params", {"two_groups": True, "use_orig_params": False}
        ),
        FROZEN_APART,
        DTYPES_APART,
    )

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        options = cls.options_of(case)
        casts = case.precision != "fp32" and not options["autocast"] and options["wrap"] != "root"
        return batch_norm_help(case, traits, casts)

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        return case.init == "lazy_loaded"  # sync_module_states refuses the CPU

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return distributed_checkpoint_offer(case, traits)

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        options = cls.options_of(case)
        if options["replicate_only"]:
            return 0
        return (
            2 if options["sharding_strategy"] == "shard_grad_op" or options["hybrid_zero2"] else 3
        )
