"""DeepSpeedStrategy, which builds DeepSpeed's config from its own arguments."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

from harness.case import Options
from harness.engines.deepspeed.declarations.engine import DeepSpeed
from harness.engines.deepspeed.declarations.options import SHARES_OF_MODEL
from harness.engines.deepspeed.drivers import checkpoints
from harness.engines.deepspeed.drivers.precision import recipe_of
from harness.engines.deepspeed.drivers.process_state import ProcessState
from harness.engines.lightning.declarations.fabric import as_deepspeed
from harness.engines.lightning.drivers.setup import StrategySetup, launch, precision_flag
from harness.engines.protocol import Checkpoint, Job

TAG = "checkpoint"  # the strategy's


class DeepSpeedSetup(StrategySetup):
    sets_up_jointly = True

    def __init__(self, job: Job, options: Options) -> None:
        from lightning.fabric.strategies import DeepSpeedStrategy

        super().__init__(job, options)
        recipe = recipe_of(job.case, DeepSpeed.options_of(as_deepspeed(job.case, options)))
        # Fabric's loop steps the scheduler, whatever DeepSpeed has skipped.
        self.recipe = dataclasses.replace(recipe, schedules_skipped_steps=True)
        self._process_state = ProcessState()
        bucket = math.ceil(SHARES_OF_MODEL["small"] * job.traits.elements)
        strategy = DeepSpeedStrategy(
            stage=options["stage"],
            offload_optimizer=options["offload"],
            offload_parameters=options["offload"] and options["stage"] == 3,
            reduce_bucket_size=bucket,
            initial_scale_power=round(math.log2(job.loss_scaling.initial)),
            loss_scale_window=job.loss_scaling.growth_interval,
            hysteresis=1,
        )
        # It has no arguments for these. Left out, DeepSpeed clips, and takes only its own Adam.
        strategy.config["gradient_clipping"] = job.case.clip or 0.0
        strategy.config["zero_force_ds_cpu_optimizer"] = False
        if options["stage"] == 3:  # or a tiny model would never be partitioned
            strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        self.fabric = launch(job.env, strategy, precision=precision_flag(job.case, options))

    def running(self) -> contextlib.AbstractContextManager[object]:
        return self._process_state.in_place()

    def update(self, model: Any, optimizer: Any) -> float | None:
        optimizer.step()
        return None  # Fabric steps ZeRO's optimizer past the engine, which so learns no norm

    def read_checkpoint(self, path: Path) -> Checkpoint:
        return checkpoints.read(path, "own", self.options["stage"], self._order, TAG)

    def close(self) -> None:
        with self.running():
            self.fabric.strategy.model.destroy()
