"""FSDPStrategy, with a unit for each block."""

from pathlib import Path

import torch

from harness.case import Options
from harness.engines import wrap_units
from harness.engines.checkpoint_files import read_file_or_shards
from harness.engines.lightning.declarations.fabric import fsdp_wrap
from harness.engines.lightning.drivers.setup import StrategySetup, launch, precision_flag
from harness.engines.protocol import Checkpoint, Job
from harness.engines.reader import plain_name
from harness.engines.recipe import Recipe
from harness.engines.torch.drivers.distributed_checkpoint import read_shards
from harness.workload.objective import DTYPES


class FSDPSetup(StrategySetup):
    def __init__(self, job: Job, options: Options) -> None:
        from lightning.fabric.strategies import FSDPStrategy
        from torch.distributed.fsdp.wrap import CustomPolicy

        super().__init__(job, options)
        case, wrap = job.case, fsdp_wrap(job.traits)
        compute, flag = DTYPES[case.precision], precision_flag(case, options)
        masters = compute if options["true_half"] else torch.float32
        self.recipe = Recipe(
            compute=compute,
            reduction=compute,
            accumulation=compute if case.no_sync else masters,
            buffers=compute,
            masters=masters,
            optimizer_state=masters,
            unused="stepped" if wrap == "root" else "either",
            skips_nonfinite=flag == "16-mixed",
        )
        units = set(wrap_units.units(job.model, wrap))
        strategy = FSDPStrategy(
            auto_wrap_policy=CustomPolicy(units.__contains__) if units else None,
            cpu_offload=bool(options["offload"]),
            state_dict_type="full" if case.checkpoint_form == "full" else "sharded",
        )
        self.fabric = launch(job.env, strategy, precision=flag)
        if self.scaler:  # FSDPPrecision raises if it is given one
            scaling = job.loss_scaling
            settings = {"scale": scaling.initial, "growth_interval": scaling.growth_interval}
            self.scaler.load_state_dict(self.scaler.state_dict() | settings)

    def build_optimizer(self) -> torch.optim.Optimizer:
        named = self.job.model.named_parameters()
        return self.job.optimizer.build((plain_name(name), p) for name, p in named)

    def read_checkpoint(self, path: Path) -> Checkpoint:
        saved = read_shards(path) if path.is_dir() else read_file_or_shards(path)
        return Checkpoint(saved["model"], saved["optimizer"].get("state", {}))
