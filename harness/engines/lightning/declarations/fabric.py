"""Fabric, whose modes are its strategies. Three of them wrap another engine."""

import dataclasses
from typing import Any

from harness.case import Case, Options
from harness.engines.colossalai.declarations.gemini import ColossalGemini
from harness.engines.declarations import Declarations
from harness.engines.deepspeed.declarations.engine import DeepSpeed
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule, needs
from harness.engines.torch.declarations.ddp import USED_ONCE, Torch, not_used_once
from harness.engines.torch.declarations.fsdp import FSDP
from harness.workload.traits import ModelTraits

_OTHER_LIBRARIES: dict[object, type[Declarations]] = {
    "gemini": ColossalGemini,
    "deepspeed": DeepSpeed,
}
_STRATEGIES_WITH = {
    "true_half": ("ddp", "model_parallel", "fsdp", "deepspeed"),
    # ModelParallelStrategy's optimizer must be built over the parameters that sharding makes.
    "joint_setup": ("ddp", "gemini", "fsdp"),
    "gradient_as_bucket_view": ("ddp",),
    "tensor_parallel_size": ("model_parallel",),
    "stage": ("deepspeed",),
    "offload": ("fsdp", "deepspeed"),
}
_MODEL_PARALLEL = {"strategy": "model_parallel"}
_16_BITS = {"precision": ("fp16", "bf16")}


def fsdp_wrap(traits: ModelTraits) -> str:
    """Every rank must run the same units."""
    return "root" if traits.routed else "blocks"


def as_deepspeed(case: Case, options: Options) -> Case:
    """The case of the deepspeed engine that the strategy amounts to."""
    own = {"stage": options["stage"], "overlap_comm": True, "offload_optimizer": options["offload"]}
    if options["stage"] == 3:
        own["offload_param"] = options["offload"]
    if options["true_half"]:
        own["buffer_dtype"] = "weights"
    if case.accumulate > 1:
        own["tells_accumulation"] = False
    return dataclasses.replace(case, options=own)


class Lightning(Declarations):
    name = "lightning"
    compiles = ("blocks",)
    takes_dropout = True
    library = "lightning"
    install_command = "pip install lightning"
    preload = ("lightning.fabric", *Torch.preload)
    axes = {
        "strategy": ("ddp", "model_parallel", "gemini", "fsdp", "deepspeed"),
        "true_half": (False, True),
        "joint_setup": (False, True),
        "gradient_as_bucket_view": (False, True),
        "tensor_parallel_size": (1, 2),
        "stage": (2, 1, 3),
        "offload": (False, True),
    }
    mode_axes = ("strategy",)
    smoke_variants = ({"strategy": "deepspeed", "stage": 3},)
    tries_any_reentrance = True
    rules = (
        *(
            rule
            for name, own in _STRATEGIES_WITH.items()
            for rule in needs(name, f"strategy={' or '.join(own)}", {"strategy": own})
        ),
        Rule(USED_ONCE, not_used_once(strategy="ddp")),
        Rule(
            "ModelParallelStrategy has fp16 only as 16-true: set true_half",
            {**_MODEL_PARALLEL, "precision": "fp16", "true_half": False},
        ),
        Rule("tensor_parallel_size must divide the world size", {"split_divides_the_world": False}),
        Rule(
            "torch's clip_grad_norm_ cannot mix split layers with those on another mesh",
            {"clip": True},
            option="tensor_parallel_size",
        ),
        Rule("fully_shard does not support scalar parameters", {**_MODEL_PARALLEL, "scalar": True}),
        Rule("every rank must run the same FSDP2 units", {**_MODEL_PARALLEL, "routed": True}),
        Rule(
            "FSDPPrecision leaves batch norm in fp32, beside 16-bit weights",
            {"strategy": "fsdp", "running_stats": True, **_16_BITS},
        ),
        Rule(
            "DeepSpeedStrategy has no no_backward_sync", {"strategy": "deepspeed", "no_sync": True}
        ),
        Rule(
            "running statistics beside 16-bit weights need true_half, which casts them",
            {"strategy": "deepspeed", "running_stats": True, "true_half": False, **_16_BITS},
        ),
        *needs("true_half", "fp16 or bf16", _16_BITS),
    )

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        facts = super().facts(case, traits)
        facts["split_divides_the_world"] = case.world_size % facts["tensor_parallel_size"] == 0
        return facts

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        """The rules of the engine that a strategy wraps hold too."""
        if reason := super().refusal(case, traits):
            return reason
        options = cls.options_of(case)
        if options["strategy"] == "fsdp":
            own = {"wrap": fsdp_wrap(traits), "cpu_offload": options["offload"]}
            return FSDP.refusal(dataclasses.replace(case, options=own), traits)
        if options["strategy"] == "gemini":
            return ColossalGemini.refusal(dataclasses.replace(case, options={}), traits)
        if options["strategy"] == "deepspeed":
            return DeepSpeed.refusal(as_deepspeed(case, options), traits)
        return None

    @classmethod
    def libraries(cls, case: Case) -> tuple[str, ...]:
        wrapped = _OTHER_LIBRARIES.get(cls.options_of(case)["strategy"])
        return (cls.library, wrapped.library) if wrapped else (cls.library,)

    @classmethod
    def preload_for(cls, case: Case) -> tuple[str, ...]:
        wrapped = _OTHER_LIBRARIES.get(cls.options_of(case)["strategy"])
        return (*cls.preload, *wrapped.preload) if wrapped else cls.preload

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        return cls.options_of(case)["strategy"] in ("fsdp", "deepspeed")

    @classmethod
    def keeps_masters(cls, case: Case) -> bool:
        options = cls.options_of(case)
        return options["strategy"] == "deepspeed" or not options["true_half"]

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        options = cls.options_of(case)
        if options["strategy"] == "deepspeed":
            return CheckpointOffer(after_skip=True)
        return CheckpointOffer(
            forms=("full",) if options["strategy"] in ("model_parallel", "fsdp") else (),
            after_skip=case.precision == "fp16" and not options["true_half"],
            from_torch=True,
            other_world_size=True,
        )

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        strategy = str(cls.options_of(case)["strategy"])
        return {"ddp": 0, "deepspeed": super().zero_stage(case)}.get(strategy, 3)
