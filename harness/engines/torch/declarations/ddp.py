"""DistributedDataParallel, under autocast."""

from harness.case import Case
from harness.engines.declarations import Declarations
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule
from harness.workload.traits import ModelTraits

# From DistributedDataParallel's docs, for any engine that wraps a model in it.
USED_ONCE = "DDP takes reentrant checkpointing only if every parameter is used exactly once"


def not_used_once(**further: object) -> list[dict[str, object]]:
    traits = ("unused", "reused", "find_unused_parameters")
    return [{"recomputes_reentrantly": True, trait: True, **further} for trait in traits]


class Torch(Declarations):
    # One tuple for all of torch's engines, so that they share a forkserver.
    preload = (
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.distributed.tensor.parallel",
    )
    tries_any_reentrance = True
    compiles = ("model", "blocks")
    takes_dropout = True


class DDP(Torch):
    name = "ddp"
    axes = {
        # The default is so small that even the smallest model fills several buckets.
        "bucket_bytes": (256, 25 * 2**20),
        "gradient_as_bucket_view": (False, True),
        "static_graph": (False, True),
        "broadcast_buffers": (True, False),
        "find_unused_parameters": (False, True),
        "skip_all_reduce_unused_params": (False, True),
        "batched_grad_copy": (False, True),
        "comm_hook": ("none", "allreduce"),
        "set_to_none": (True, False),
    }
    rules = (
        *(
            Rule(
                f"{name} needs every batch to use the same parameters", {name: True, "varies": True}
            )
            for name in ("static_graph", "skip_all_reduce_unused_params")
        ),
        Rule(
            "zeroed gradients step an unused parameter only if it was used before",
            {"set_to_none": False, "varies": True},
        ),
        Rule(USED_ONCE, not_used_once(static_graph=False)),
    )

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        skips = case.precision == "fp16"
        return CheckpointOffer(
            after_skip=skips, generators=True, from_torch=True, other_world_size=True
        )
