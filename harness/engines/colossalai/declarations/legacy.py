"""The first ZeRO-3: ShardedModelV2 and ShardedOptimizerV2, from `colossalai.legacy`."""

from harness.case import Case
from harness.engines.colossalai.declarations.booster import ADAM_ONLY, ColossalAI
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule, needs
from harness.workload.traits import ModelTraits


class ColossalLegacy(ColossalAI):
    name = "colossalai-legacy"
    preload = (*ColossalAI.preload, "colossalai.legacy.zero")
    axes = {
        "shard_strategy": ("bucket", "tensor"),
        "shard_param": (True, False),
        "tensor_placement_policy": ("cuda", "cpu", "auto"),
        "gpu_margin_mem_ratio": (0.0, 0.7),
        "reuse_fp16_shard": (False, True),
        # 256 bytes, so that a bucket fills; no buckets; everything in one.
        "reduce_scatter_bucket_size_mb": (2**-12, 0, 1),
        "fp32_reduce_scatter": (False, True),
        "gradient_predivide_factor": (1.0, "auto"),
        "hybrid_adam": (False, True),
    }
    # The two strategies shard alike, and differ in how many tensors they gather at once.
    smoke_variants = ({"shard_strategy": "tensor"}, {"shard_param": False})
    rules = (
        Rule("ZeroInitContext casts every model to fp16 or bf16", {"precision": "fp32"}),
        Rule("ShardedModelV2 has no no_sync", {"no_sync": True}),
        ADAM_ONLY,
        Rule(
            "reuse_fp16_shard keeps the gradient in the weight, so it cannot accumulate",
            {"reuse_fp16_shard": True, "accumulates": True},
        ),
        *needs(
            "reuse_fp16_shard",
            "hybrid_adam: torch's optimizers take no half gradient",
            {"hybrid_adam": True},
        ),
        *needs(
            "gpu_margin_mem_ratio",
            "tensor_placement_policy=auto",
            {"tensor_placement_policy": "auto"},
        ),
        *needs("gpu_margin_mem_ratio", "hybrid_adam", {"hybrid_adam": True}),
        Rule(
            "each module gathers its weights when called, so all ranks must call the same",
            {"routed": True},
            unless={"world_size": 1},
        ),
    )

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        """On a CPU its asserts on devices are dropped, and they alone show an unmoved weight."""
        return cls.options_of(case)["tensor_placement_policy"] != "cuda"

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return CheckpointOffer(after_skip=case.precision == "fp16")

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        return 3 if cls.options_of(case)["shard_param"] else 2
