"""torch's DDP through ColossalAI's Booster and TorchDDPPlugin."""

import torch

from harness.engines.colossalai.declarations import ddp as declared
from harness.engines.colossalai.drivers.booster import BoosterEngine
from harness.engines.colossalai.standins import cpu_device
from harness.engines.layouts import layout_of
from harness.engines.protocol import Job
from harness.engines.reader import number_of
from harness.engines.recipe import Recipe
from harness.workload.objective import DTYPES


class ColossalDDP(declared.ColossalDDP, BoosterEngine):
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
            cpu_device.install_amp(job.env.device)
            mixed_precision = FP16TorchMixedPrecision(
                init_scale=job.loss_scaling.initial,
                growth_interval=job.loss_scaling.growth_interval,
            )
        plugin = TorchDDPPlugin(find_unused_parameters=job.traits.unused, **self.options)
        optimizer = job.optimizer.build(job.model.named_parameters())
        self.boost(plugin, optimizer, mixed_precision)
        scaler = self.optimizer.scaler if fp16 else None
        self.use_layout(layout_of(self.model, optimizer, scaler=scaler, plain=job.model))

    def update(self) -> float | None:
        norm = None
        if self.job.case.clip is not None:
            norm = self.optimizer.clip_grad_by_norm(self.job.case.clip)  # None in fp16
        self.optimizer.step()
        return number_of(norm)
