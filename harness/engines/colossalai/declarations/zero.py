"""ZeRO stages 1 and 2, through Booster's LowLevelZeroPlugin."""

from harness.case import Case
from harness.engines.colossalai.declarations.booster import ADAM_ONLY, EXTRA_DP_DIVIDES, Booster
from harness.engines.rules import Rule


class ColossalZero(Booster):
    name = "colossalai-zero"
    axes = {
        "stage": (1, 2),
        "overlap_communication": (True, False),
        "overlap_allgather": (False, True),
        "cpu_offload": (False, True),
        # In elements: a quarter of the model's, too few for any tensor, enough for all.
        "reduce_bucket_size": ("quarter", 1, 2**20),
        "master_weights": (True, False),
        "communication_dtype": ("same", "fp32", "bf16"),
        "extra_dp_size": (1, 2),
        "hybrid_adam": (False, True),
    }
    mode_axes = ("stage",)
    pinned = (
        Case(
            model="moe", engine=name, options={"stage": 1}, world_size=1, accumulate=4, no_sync=True
        ),
    )
    rules = (
        Rule("the plugin supports no_sync in stage 1 only", {"no_sync": True, "stage": 2}),
        EXTRA_DP_DIVIDES,
        ADAM_ONLY,
    )
