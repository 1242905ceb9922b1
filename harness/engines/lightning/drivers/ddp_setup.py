"""DDPStrategy."""

import torch

from harness.case import Options
from harness.engines.compiling import bucket_megabytes
from harness.engines.lightning.drivers.setup import StrategySetup, launch, precision_flag, recipe_of
from harness.engines.protocol import Job

TINY_BUCKET_BYTES = 256  # so that even the smallest model fills several


class DDPSetup(StrategySetup):
    def __init__(self, job: Job, options: Options) -> None:
        from lightning.fabric.plugins import MixedPrecision
        from lightning.fabric.strategies import DDPStrategy

        super().__init__(job, options)
        self.recipe = recipe_of(job.case, options)
        strategy = DDPStrategy(
            bucket_cap_mb=bucket_megabytes(job.case, TINY_BUCKET_BYTES),
            find_unused_parameters=job.traits.unused,
            gradient_as_bucket_view=options["gradient_as_bucket_view"],
        )
        flag = precision_flag(job.case, options)
        if flag == "16-mixed":  # only the plugin takes a scaler, and stays fp16 on a CPU
            device_type, scaling = job.env.device.type, job.loss_scaling
            scaler = torch.amp.GradScaler(
                device_type, init_scale=scaling.initial, growth_interval=scaling.growth_interval
            )
            self.fabric = launch(job.env, strategy, MixedPrecision(flag, device_type, scaler))
        else:
            self.fabric = launch(job.env, strategy, precision=flag)
