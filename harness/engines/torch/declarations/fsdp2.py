"""`fully_shard`: alone, replicated (HSDP), with tensor parallelism and in a pipeline."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from harness.case import Case, Options
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule, needs
from harness.engines.torch.declarations.ddp import Torch
from harness.engines.torch.declarations.fsdp import (
    AUTOCAST_IN_16_BITS,
    SAME_UNITS,
    distributed_checkpoint_offer,
)
from harness.workload.traits import ModelTraits

CAST_BUFFERS = "the buffers were cast to the weights' dtype, as batch norm needs"
REDUCED_UNUSED = "reduce_scatter_unused_params was turned on, as ranks use different parameters"
_PIPELINE = {"parallelism": "pp"}


def smallest_factor(world_size: int) -> int:
    """The smallest number of ranks above one that divides the world evenly, if there is any."""
    return next((size for size in range(2, world_size + 1) if world_size % size == 0), 1)


def hybrid_shape(world_size: int, replicate_only: bool) -> dict[str, int]:
    shards = 1 if replicate_only else smallest_factor(world_size)
    return {"replicate": world_size // shards, "shard": shards}


def mesh_shape(options: Options, world_size: int) -> dict[str, int]:
    split = smallest_factor(world_size)
    return {
        "fsdp": {"shard": world_size},
        "hsdp": hybrid_shape(world_size, bool(options["replicate_only"])),
        "tp": {"shard": world_size // split, "tp": split},
        "pp": {"pp": split, "shard": world_size // split},
    }[str(options["parallelism"])]


class FSDP2(Torch):
    name = "fsdp2"
    axes = {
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
        "premul_sum": (False, True),
    }
    tried_singly = ("premul_sum",)
    pinned = (
        Case(
            model="simple_net",
            engine="fsdp2",
            options={"parallelism": "hsdp", "premul_sum": True},
            precision="bf16",
            world_size=4,
        ),
    )
    mode_axes = ("parallelism",)
    inits = ("lazy", "lazy_loaded")
    smoke_variants = ({"parallelism": "fsdp", "reshard_after_forward": False},)
    rules = (
        *needs(("replicate_only", "defer_all_reduce"), "parallelism=hsdp", {"parallelism": "hsdp"}),
        Rule(
            "FSDP2 takes PREMUL_SUM only for a factor that is not the number of shards",
            {"shards_and_replicates": False},
            option="premul_sum",
        ),
        Rule(
            "a forced sum takes the place of PREMUL_SUM",
            {"gradient_division": ["sum", "factor"]},
            option="premul_sum",
        ),
        *needs("tp_style", "parallelism=tp", {"parallelism": "tp"}),
        *needs(("pp_schedule", "scale_grads"), "parallelism=pp", _PIPELINE),
        *(
            Rule(
                f"{name} acts between micro-batches that the user's own loop runs",
                [{"accumulates": False}, _PIPELINE],
                option=name,
            )
            for name in ("reshard_after_backward", "set_is_last_backward", "defer_all_reduce")
        ),
        Rule("no_sync defers the all-reduce already", {"defer_all_reduce": True, "no_sync": True}),
        Rule("a single unit has nothing to prefetch", {"prefetch": True, "wrap": "root"}),
        *AUTOCAST_IN_16_BITS,
        Rule(
            "fp32 parameters are reduced in fp32 already",
            [{"precision": "fp32"}, {"autocast": True}],
            option="reduce_dtype",
        ),
        *(
            Rule(
                f"parallelism={way} needs two ranks or more", {"parallelism": way, "world_size": 1}
            )
            for way in ("hsdp", "tp", "pp")
        ),
        Rule("a pipeline's schedule calls the stages itself", {**_PIPELINE, "compile": "model"}),
        Rule("fully_shard does not support scalar parameters", {"scalar": True}),
        SAME_UNITS,
        Rule(
            "a number for reshard_after_forward must be a proper divisor of the shards",
            {"reshard_after_forward": 2, "shards_pair_up": False},
        ),
        Rule(
            "FSDP2 does not reshard tensor-parallel parameters to a smaller mesh",
            {"reshard_after_forward": 2, "parallelism": "tp"},
        ),
        Rule(
            "sharding a later dimension needs even sizes, which tensor parallelism may not leave",
            {"parallelism": "tp"},
            option="shard_dim",
        ),
        Rule(
            "a pipeline needs an nn.Sequential with a block for each stage",
            {**_PIPELINE, "blocks_fill_stages": False},
        ),
        Rule(
            "torch's pipeline does not keep weights tied between stages",
            {**_PIPELINE, "tied": True},
        ),
        Rule(
            "a pipeline stage always holds its reduction back until the last micro-batch",
            {**_PIPELINE, "no_sync": True},
        ),
        Rule(
            "recomputation updates running statistics again, in an order that the schedule sets",
            {**_PIPELINE, "running_stats": True, "recompute": True, "accumulates": True},
        ),
        Rule(
            "this schedule needs at least as many micro-batches as stages",
            {"micro_batches_fill_stages": False},
            option="pp_schedule",
        ),
    )

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        facts = super().facts(case, traits)
        shape = mesh_shape(facts, case.world_size)
        facts["shards_pair_up"] = shape["shard"] > 2 and shape["shard"] % 2 == 0
        facts["shards_and_replicates"] = shape["shard"] > 1 and shape.get("replicate", 1) > 1
        facts["blocks_fill_stages"] = traits.blocks >= shape.get("pp", 0)
        facts["micro_batches_fill_stages"] = case.accumulate >= shape.get("pp", 0)
        return facts

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        # DTensor's docs promise its random numbers on GPUs alone, and gloo has no PREMUL_SUM.
        return case.init == "lazy" or bool(cls.options_of(case)["premul_sum"])

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        offer = distributed_checkpoint_offer(case, traits)
        if cls.options_of(case)["parallelism"] != "pp":
            return offer
        # A stage's full state dict is that of its own layers only.
        forms = tuple(form for form in offer.forms if form != "full")
        return dataclasses.replace(offer, forms=forms, from_torch=False)

    @classmethod
    def pool_for(cls, case: Case) -> str:
        """DTensor's caches take two meshes of one shape for the same, whatever their backends."""
        return f"{cls.name}-offload" if cls.options_of(case)["offload"] else cls.name

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        if case.unmended:
            return []
        own = cls.options_of(case)
        given = []
        if case.precision != "fp32" and not own["autocast"] and traits.running_stats:
            given.append(CAST_BUFFERS)
        if traits.routed and not own["reduce_scatter_unused_params"]:
            given.append(REDUCED_UNUSED)
        return given

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        return 0 if cls.options_of(case)["replicate_only"] else 3
