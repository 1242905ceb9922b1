"""What ColossalAI's engines share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from harness.case import Case
from harness.engines.declarations import Declarations
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule
from harness.workload.traits import ModelTraits

ADAM_ONLY = Rule(
    "HybridAdam can stand for Adam and AdamW alone",
    {"hybrid_adam": True, "optimizer": ("sgd", "own")},
)
EXTRA_DP_DIVIDES = Rule("extra_dp_size must divide the world size", {"extra_dp_divides": False})


class ColossalAI(Declarations):
    library = "colossalai"
    install_command = "pip install colossalai==0.5.0"
    preload: ClassVar[tuple[str, ...]] = ("colossalai.booster.plugin",)
    used_on_import = {"torch.jit.script": "shardformer/layer/utils.py"}
    tries_any_reentrance = True
    takes_dropout = True

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        facts = super().facts(case, traits)
        facts["extra_dp_divides"] = case.world_size % facts.get("extra_dp_size", 1) == 0
        return facts


class Booster(ColossalAI):
    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        # safetensors refuses to put two names of one tensor into one file.
        whole = () if traits.tied else ("safetensors",)
        return CheckpointOffer(
            forms=("sharded", *whole, "sharded_safetensors"),
            after_skip=case.precision == "fp16",
            from_torch=True,
            weights_alone=True,
            other_world_size=True,
        )

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        overlaps = bool(cls.options_of(case).get("overlap_allgather"))
        if overlaps and not case.unmended:
            return ["its all-gathers were waited for between steps"]
        return []
