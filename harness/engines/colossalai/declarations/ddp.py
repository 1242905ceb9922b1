"""torch's DDP through Booster's TorchDDPPlugin."""

from harness.engines.colossalai.declarations.booster import Booster
from harness.engines.rules import Rule
from harness.engines.torch.declarations.ddp import USED_ONCE, not_used_once


class ColossalDDP(Booster):
    name = "colossalai-ddp"
    axes = {
        # 256 bytes, so that even the smallest model fills several buckets.
        "bucket_cap_mb": (2**-12, 25),
        "gradient_as_bucket_view": (False, True),
        "static_graph": (False, True),
    }
    rules = (
        Rule(
            "Booster implements only fp16: its BF16MixedPrecision is an empty class",
            {"precision": "bf16"},
        ),
        Rule(
            "the plugin converts to SyncBatchNorm, whose statistics are not DDP's",
            {"running_stats": True},
        ),
        Rule(
            "static_graph needs the same parameters used in every pass",
            {"static_graph": True, "varies": True},
        ),
        Rule(USED_ONCE, not_used_once()),
    )
