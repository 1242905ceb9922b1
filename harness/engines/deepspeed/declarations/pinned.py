"""The plainest case of each silent bug that a release of DeepSpeed had.

A covering array gives a pair of values some row, but that row may hold an option which an older
release lacks, or meet another bug. These cases set only the options that their own bug needs.
"""

from typing import Any

from harness.case import Case, Options


def _case(options: Options, model: str = "simple_net", **fields: Any) -> Case:
    mode = {"stage": options["stage"], "pipeline": False}
    return Case(model=model, engine="deepspeed", options={**mode, **options}, **fields)


_OFFLOAD: Options = {"stage": 2, "offload_optimizer": True}
_UNTOLD: Options = {"tells_accumulation": False}

# Micro-batches that are lost, misweighted or not reduced.
ACCUMULATED = _case({"stage": 2}, accumulate=4)
ACCUMULATED_IN_FP32 = _case(
    {"stage": 1, "grad_accum_dtype": "fp32"}, precision="bf16", accumulate=2
)
OFFLOADED = _case(_OFFLOAD, accumulate=4)
OFFLOADED_BY_HAND = _case({**_OFFLOAD, **_UNTOLD, "boundary": "manual"}, accumulate=2)
PIPELINED = _case({"stage": 0, "pipeline": True}, accumulate=4)
BYPASSED = _case({"stage": 2, "forward": "module"}, accumulate=4)
# A later backward pass that overwrites an earlier one's gradient.
TWO_BACKWARDS = _case({"stage": 2, **_UNTOLD}, accumulate=2)
FORWARDS_FIRST = _case({"stage": 3, "forwards_first": True}, accumulate=2)
REENTRANT = _case({"stage": 3}, "alternating_branches", recompute=True)
# The gradient of a layer that is not always used, kept or lost.
IN_TURN = _case({"stage": 3}, "alternating_branches")
OFFLOADED_IN_TURN = _case(_OFFLOAD, "alternating_branches", accumulate=2)
# A loss scale that is never applied, or never taken off before clipping; an inf let through.
UNWRAPPED_BF16 = _case({"stage": 0}, precision="bf16")
UNWRAPPED_FP16 = _case({"stage": 0}, precision="fp16")
AUTOCAST_CLIPPED = _case({"stage": 2, "torch_autocast": True}, precision="fp16", clip=1.0)
BF16_OVERFLOW = _case({"stage": 2}, precision="bf16", check="overflow")
# A stale copy after loading.
HPZ_RESUMED = _case({"stage": 3, "zero_hpz_partition_size": 2}, check="checkpoint")
WEIGHTS_ALONE = _case({"stage": 3}, check="checkpoint", resume="weights")

# What the config builds, where one option at a time would not reach it.
_ADAM: Options = {"optimizer_type": "Adam"}
_MUON: Options = {"optimizer_type": "Muon"}
_FP16_OVERFLOW: dict[str, Any] = {"precision": "fp16", "check": "overflow"}
CPU_ADAM = _case({**_OFFLOAD, **_ADAM}, precision="bf16", optimizer="adam", two_groups=True)
CPU_ADAM_CLIPS = _case({**_OFFLOAD, **_ADAM, "stage": 3}, precision="fp16", clip=1.0)
FUSED_ADAM_RESUMED = _case({"stage": 0, **_ADAM}, precision="bf16", check="checkpoint")
FUSED_ADAM_SCALED = _case({"stage": 0, **_ADAM}, precision="fp16")
TORCH_ADAM = _case({"stage": 3, **_ADAM, "torch_adam": True}, optimizer="adam", schedule=True)
MUON_ACCUMULATED = _case({"stage": 3, **_MUON, "reduce_scatter": False}, "muon", accumulate=4)
MUON_UNWRAPPED = _case({"stage": 0, **_MUON, "ns_method": "standard"}, "muon", optimizer="adam")
MUON_RESUMED = _case({"stage": 1, **_MUON}, "muon", precision="bf16", check="checkpoint")
MUON_CLIPPED = _case({"stage": 2, **_MUON}, clip=1.0)
MUON_SCALED = _case({"stage": 2, **_MUON}, **_FP16_OVERFLOW)
MUON_AUTOCAST = _case({"stage": 2, **_MUON, "torch_autocast": True}, precision="fp16")
MUON_OFFLOADED = _case({**_OFFLOAD, **_MUON}, **_FP16_OVERFLOW)
ADAGRAD_RESUMED = _case(
    {"stage": 2, "optimizer_type": "Adagrad"}, check="checkpoint", schedule=True
)
ADAGRAD_SAVED = _case(
    {"stage": 0, "optimizer_type": "Adagrad"}, check="checkpoint", precision="bf16"
)
# Each to its end, and through a skipped step and a resume.
DECAYED = _case({"stage": 1, "scheduler_type": "WarmupDecayLR", "warmup_type": "linear"}, steps=10)
COSINE = _case({"stage": 2, "scheduler_type": "WarmupCosineLR"}, steps=10, two_groups=True)
CYCLED = _case({"stage": 0, "scheduler_type": "OneCycle"}, steps=10, accumulate=2)
INHERITED = _case(
    {"stage": 1, "scheduler_type": "WarmupLR", "warmup_max_lr": "inherited"},
    steps=5,
    two_groups=True,
)
CYCLED_BY_STAIRS = _case({"stage": 1, "scheduler_type": "OneCycle", "staircase": True}, steps=10)
RAISED_BY_STAIRS = _case({"stage": 1, "scheduler_type": "LRRangeTest", "staircase": True}, steps=5)
WARMUP_SKIPPED = _case({"stage": 2, "scheduler_type": "WarmupLR"}, check="overflow")
WARMUP_RESUMED = _case({"stage": 3, **_ADAM, "scheduler_type": "WarmupLR"}, check="checkpoint")

PINNED = tuple(value for value in list(vars().values()) if isinstance(value, Case))
