"""torch's DDP through ColossalAI's Booster and TorchDDPPlugin."""

from typing import Any

import torch

from harness.case import Case
from harness.engines.colossalai_booster import BoosterEngine
from harness.engines.ddp import reentrant_refusal
from harness.engines.optimizer_names import state_by_name
from harness.engines.protocol import Job, OptimizerState, Tensors
from harness.engines.recipe import DTYPES, Recipe
from harness.engines.standins import colossalai_amp
from harness.workload.traits import ModelTraits


class ColossalDDP(BoosterEngine):
    name = "colossalai-ddp"
    axes = {
        # 256 bytes, so that even the smallest model fills several buckets.
        "bucket_cap_mb": (2**-12, 25),
        "gradient_as_bucket_view": (False, True),
        "static_graph": (False, True),
    }

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        if case.precision == "bf16":
            return "Booster implements only fp16: its BF16MixedPrecision is an empty class"
        if traits.running_stats:
            return "the plugin converts to SyncBatchNorm, whose statistics are not DDP's"
        if traits.varies and cls.options_of(case)["static_graph"]:
            return "static_graph needs the same parameters used in every pass"
        return reentrant_refusal(case, traits)

    def __init__(self, job: Job) -> None:
        from colossalai.booster.mixed_precision import FP16TorchMixedPrecision
        from colossalai.booster.plugin import TorchDDPPlugin

        super().__init__(job)
        fp16 = job.case.precision == "fp16"
        self.recipe = Recipe(
            compute=DTYPES[job.case.precision],
            autocast=fp16,
            reduction=torch.float32,
            accumulation=torch.float32,
            buffers=torch.float32,
            broadcasts_buffers=True,
            skips_nonfinite=fp16,
            rebuilds_buckets=True,
        )
        mixed_precision = None
        if fp16:
            colossalai_amp.install(job.env.device)
            mixed_precision = FP16TorchMixedPrecision(
                init_scale=job.loss_scaling.initial,
                growth_interval=job.loss_scaling.growth_interval,
            )
        plugin = TorchDDPPlugin(find_unused_parameters=job.traits.unused, **self.options)
        self.boost(plugin, job.optimizer.build(job.model.named_parameters()), mixed_precision)

    def update(self) -> float | None:
        norm = None
        if self.job.case.clip is not None:
            norm = self.optimizer.clip_grad_by_norm(self.job.case.clip)  # None in fp16
        self.optimizer.step()
        return None if norm is None else norm.item()

    def masters(self) -> Tensors:
        return dict(self.job.model.named_parameters())

    def optimizer_state(self) -> OptimizerState:
        return state_by_name(self.optimizer.unwrap().state_dict(), self.order)

    def working_weights(self) -> Tensors:
        return dict(self.job.model.named_parameters(remove_duplicate=False))

    def loss_scale(self) -> float:
        return self.optimizer.scaler.get_scale() if self.recipe.skips_nonfinite else 1.0

    def set_aside(self) -> dict[str, Any]:
        if not self.recipe.skips_nonfinite:
            return {}
        return {"loss scale": self.optimizer.scaler.state_dict()}

    def put_back(self, part: str, kept: Any) -> None:
        if part != "loss scale":
            raise KeyError(part)
        self.optimizer.scaler.load_state_dict(kept)
