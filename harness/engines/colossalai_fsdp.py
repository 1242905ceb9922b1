"""torch's first FSDP through ColossalAI's Booster and TorchFSDPPlugin."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from harness.case import Case
from harness.engines import fsdp_batch_norm, fsdp_state, wrap_units
from harness.engines.colossalai_booster import BoosterEngine
from harness.engines.protocol import Job, OptimizerState, ShardEnds, Tensors
from harness.engines.recipe import DTYPES, CheckpointOffer, Recipe
from harness.engines.standins import colossalai_fsdp_device, torch_offload
from harness.workload.traits import ModelTraits


class ColossalFSDP(BoosterEngine):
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

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        options = cls.options_of(case)
        if case.no_sync:
            return "the plugin does not support no_sync"
        if case.two_groups:
            return "the plugin warns that it does not support several parameter groups"
        if case.clip is None and options["clip_with"] != "fsdp":
            return "clip_with has no meaning without clipping"
        if case.optimizer != "adamw" and case.options.get("mend_adamw") is False:
            return "mend_adamw has no meaning for another optimizer"
        if traits.scalar:
            return "FSDP refuses parameters that have no dimensions"
        if traits.routed and options["wrap"] != "root":
            return "every rank must run the same units, so a model that routes needs wrap=root"
        if traits.frozen and options["wrap"] != "layers":
            return "without use_orig_params, frozen weights need their own units: wrap=layers"
        in_parts = case.recompute and traits.reentrant
        if options["cpu_offload"] and (in_parts or case.accumulate > 1):
            return "with CPU offload, FSDP accumulates gradients only under no_sync"
        return None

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
        mends_adamw = case.optimizer == "adamw" and bool(options["mend_adamw"])
        adamw = "decoupled_weight_decay was dropped from AdamW's defaults"
        return [adamw] * mends_adamw + fsdp_batch_norm.help_with(case, traits, casts)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        colossalai_fsdp_device.install(job.env.device)
        if self.options["cpu_offload"]:
            torch_offload.install(job.env.device)
        dtype = DTYPES[job.case.precision]
        self.recipe = Recipe(
            compute=dtype,
            reduction=dtype,
            accumulation=torch.float32,
            buffers=dtype,
            fp32_modules=fsdp_batch_norm.left_in_fp32(job.case, job.model, bool(self._units())),
            unused="stepped" if self.options["wrap"] == "root" else "either",
        )
        optimizer = job.optimizer.build(job.model.named_parameters())
        if job.case.optimizer == "adamw" and self.options["mend_adamw"]:
            # The plugin hands the defaults back to the constructor, which does not take this one.
            optimizer.defaults.pop("decoupled_weight_decay", None)
        self.boost(self._plugin(dtype), optimizer)
        self._fsdp = self.model.unwrap()
        # The plugin's checkpoints number parameters unit by unit, not in the plain model's order.
        self.order = list(self.masters())

    def _units(self) -> set[torch.nn.Module]:
        return set(wrap_units.units(self.job.model, str(self.options["wrap"])))

    def _plugin(self, dtype: torch.dtype) -> Any:
        from colossalai.booster.plugin import TorchFSDPPlugin
        from torch.distributed import fsdp
        from torch.distributed.fsdp.wrap import CustomPolicy

        options: Any = self.options
        units = self._units()
        prefetch = {
            "pre": fsdp.BackwardPrefetch.BACKWARD_PRE,
            "post": fsdp.BackwardPrefetch.BACKWARD_POST,
        }
        batch_norm = fsdp_batch_norm.precision_arguments(self.job.case)
        half = fsdp.MixedPrecision(dtype, dtype, dtype, **batch_norm)
        return TorchFSDPPlugin(
            sharding_strategy=fsdp.ShardingStrategy[options["sharding_strategy"].upper()],
            cpu_offload=fsdp.CPUOffload(offload_params=options["cpu_offload"]),
            auto_wrap_policy=CustomPolicy(units.__contains__) if units else None,
            backward_prefetch=prefetch.get(options["backward_prefetch"]),
            mixed_precision=None if dtype == torch.float32 else half,
        )

    def update(self) -> float | None:
        norm, max_norm = None, self.job.case.clip
        if max_norm is not None and self.options["clip_with"] == "fsdp":
            norm = self._fsdp.clip_grad_norm_(max_norm).item()
        elif max_norm is not None:
            norm = self.optimizer.clip_grad_by_norm(max_norm).item()
        self.optimizer.step()
        return norm

    def masters(self) -> Tensors:
        return fsdp_state.masters(self._fsdp)

    def optimizer_state(self) -> OptimizerState:
        return fsdp_state.optimizer_state(self._fsdp, self.optimizer.unwrap())

    def shard_ends(self) -> ShardEnds:
        return fsdp_state.shard_ends(self._fsdp)

    def working_weights(self) -> Tensors:
        return fsdp_state.working_weights(self._fsdp)
