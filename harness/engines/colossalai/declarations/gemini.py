"""Gemini: ZeRO over chunks of parameters that move between device and host."""

from collections.abc import Sequence
from typing import Any

from harness.case import Case, OptionValue
from harness.engines.colossalai.declarations.booster import EXTRA_DP_DIVIDES, Booster
from harness.engines.colossalai.declarations.hybrid import (
    FAMILIES_WITH_A_POLICY,
    RANKS_PER_LAYER,
    family_of,
)
from harness.engines.rules import Rule
from harness.workload.traits import ModelTraits

# These go to GeminiPlugin as they are.
PLUGIN_AXES: dict[str, tuple[OptionValue, ...]] = {
    "placement_policy": ("static", "auto"),
    "shard_param_frac": (1.0, 0.0),
    "offload_optim_frac": (0.0, 0.5, 1.0),
    "offload_param_frac": (0.0, 0.5, 1.0),
    "gpu_margin_mem_ratio": (0.0, 0.5),
    "master_weights": (True, False),
    "max_prefetch": (0, 2),
    "enable_async_reduce": (True, False),
    "pin_memory": (True, False),
    "extra_dp_size": (1, 2),
}
_ONLY_UNDER_POLICY = {
    "static": ("shard_param_frac", "offload_optim_frac", "offload_param_frac"),
    "auto": ("gpu_margin_mem_ratio", "tight_memory"),
}


def _split(model: str, chunks: str | None = None, **fields: Any) -> Case:
    options: dict[str, Any] = {
        "shard_param_frac": 1.0,
        **({"chunks": chunks} if chunks else {}),
        "tp_size": 2,
    }
    return Case(model=model, engine="colossalai-gemini", options=options, **fields)


class ColossalGemini(Booster):
    name = "colossalai-gemini"
    inits = ("lazy", "lazy_loaded")
    axes = PLUGIN_AXES | {
        "enable_gradient_accumulation": ("auto", True),  # "auto": if the case accumulates
        "chunks": ("searched", "tiny", "gathered"),
        "tight_memory": (False, True),
        "tp_size": (1, RANKS_PER_LAYER),
    }
    tried_singly = ("tp_size",)
    pinned = (
        _split("llama", precision="bf16", world_size=4, accumulate=2),
        _split("bert", precision="fp16", check="overflow"),
        _split("llama", "gathered", precision="fp16", check="checkpoint"),
        # One for each known bug.
        _split("llama", precision="fp16", clip=1.0),
        _split("llama", precision="bf16", check="checkpoint"),
        _split("llama", precision="bf16", recompute=True),
        _split("bert", "tiny", precision="bf16"),
        _split("gpt2", precision="bf16"),
    )
    # Auto placement imports the legacy package, which takes each rank a second.
    preload = (*Booster.preload, "colossalai.legacy.zero")
    mode_axes = ("shard_param_frac",)
    smoke_variants = ({"placement_policy": "auto", "shard_param_frac": 1.0},)
    rules = (
        Rule("Gemini has no fp32", {"precision": "fp32"}),
        Rule(
            "GeminiOptimizer takes only ColossalAI's own Adams",
            unless={"optimizer": ("adamw", "adam")},
        ),
        Rule("Gemini has no no_sync", {"no_sync": True}),
        Rule("Gemini's chunks do not support unused parameters", {"unused": True}),
        EXTRA_DP_DIVIDES,
        Rule("tp_size times extra_dp_size must divide the world size", {"mesh_divides": False}),
        Rule(
            "tp_size needs a class of model for which Shardformer has a policy",
            unless={"family": FAMILIES_WITH_A_POLICY},
            option="tp_size",
        ),
        *(
            Rule(
                f"{name} is only for {way} placement", unless={"placement_policy": way}, option=name
            )
            for way, names in _ONLY_UNDER_POLICY.items()
            for name in names
        ),
        Rule(
            "offload_param_frac is ignored unless shard_param_frac and offload_optim_frac are 1",
            unless={"shard_param_frac": 1.0, "offload_optim_frac": 1.0},
            option="offload_param_frac",
        ),
        Rule(
            "gpu_margin_mem_ratio moves only master weights",
            {"master_weights": False},
            option="gpu_margin_mem_ratio",
        ),
        Rule(
            "tight memory leaves no margin", {"tight_memory": True}, option="gpu_margin_mem_ratio"
        ),
        Rule(
            "a chunk that is kept gathered is never evicted",
            {"tight_memory": True, "chunks": "gathered"},
        ),
        Rule(
            "enable_async_reduce turns pin_memory on",
            {"enable_async_reduce": True, "pin_memory": False},
        ),
    )

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        facts = super().facts(case, traits)
        facts["family"] = family_of(traits)
        facts["mesh_divides"] = case.world_size % (facts["tp_size"] * facts["extra_dp_size"]) == 0
        return facts

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        spared = bool(cls.options_of(case)["max_prefetch"]) and case.resume != "used"
        if spared and case.evaluates and not case.unmended:
            return ["with max_prefetch, it made no evaluation pass"]
        return []

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        return 3 if cls.options_of(case)["shard_param_frac"] else 2
