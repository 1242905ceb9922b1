"""torch's first FSDP through Booster's TorchFSDPPlugin."""

import dataclasses
from collections.abc import Sequence

from harness.case import Case
from harness.engines.colossalai.declarations.booster import Booster
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule
from harness.engines.torch.declarations.fsdp import (
    DTYPES_APART,
    FROZEN_APART,
    OFFLOADED_SUMS,
    SAME_UNITS,
    batch_norm_help,
)
from harness.workload.traits import ModelTraits


class ColossalFSDP(Booster):
    name = "colossalai-fsdp"
    axes = {
        "sharding_strategy": ("full_shard", "shard_grad_op"),
        "wrap": ("blocks", "layers", "root"),
        "cpu_offload": (False, True),
        "backward_prefetch": ("none", "pre", "post"),
        "clip_with": ("fsdp", "optimizer"),
        "mend_adamw": (True, False),
    }
    mode_axes = ("sharding_strategy",)
    rules = (
        Rule("the plugin does not support no_sync", {"no_sync": True}),
        Rule(
            "the plugin warns that it does not support several parameter groups",
            {"two_groups": True},
        ),
        Rule("clip_with has no meaning without clipping", {"clip": False}, option="clip_with"),
        Rule(
            "mend_adamw has no meaning for another optimizer",
            unless={"optimizer": "adamw"},
            option="mend_adamw",
        ),
        Rule("FSDP refuses parameters that have no dimensions", {"scalar": True}),
        SAME_UNITS,
        DTYPES_APART,
        FROZEN_APART,
        OFFLOADED_SUMS,
    )

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        # The plugin numbers parameters unit by unit, which is torch's order only in a single unit.
        from_torch = cls.options_of(case)["wrap"] == "root"
        offer = super().checkpoint_offer(case, traits)
        return dataclasses.replace(offer, after_skip=False, from_torch=from_torch)

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        options = cls.options_of(case)
        casts = case.precision != "fp32" and options["wrap"] != "root"
        given = []
        if case.optimizer == "adamw" and options["mend_adamw"]:
            given.append("decoupled_weight_decay was dropped from AdamW's defaults")
        return given + batch_norm_help(case, traits, casts)

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        return 3 if cls.options_of(case)["sharding_strategy"] == "full_shard" else 2
