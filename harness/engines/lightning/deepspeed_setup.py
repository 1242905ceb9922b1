"""DeepSpeedStrategy, which builds DeepSpeed's config from its own arguments."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

from harness.case import Case, Options
from harness.engines.deepspeed import DeepSpeed, checkpoints
from harness.engines.deepspeed.config import SHARES_OF_MODEL
from harness.engines.deepspeed.options import recipe_of
from harness.engines.deepspeed.process_state import ProcessState
from harness.engines.deepspeed.state import StateReader
from harness.engines.lightning.setups import Setup, launch, precision_flag
from harness.engines.protocol import Checkpoint, Job, OptimizerState, ShardEnds, Tensors
from harness.engines.recipe import CheckpointOffer
from harness.workload.traits import ModelTraits

TAG = "checkpoint"  # the strategy's


def _as_deepspeed(case: Case, options: Options) -> Case:
    """The case of the deepspeed engine that the strategy amounts to."""
    own = {"stage": options["stage"], "overlap_comm": True, "offload_optimizer": options["offload"]}
    if options["stage"] == 3:
        own["offload_param"] = options["offload"]
    if options["true_half"]:
        own["buffer_dtype"] = "weights"
    if case.accumulate > 1:
        own["tells_accumulation"] = False
    return dataclasses.replace(case, options=own)


class DeepSpeedSetup(Setup):
    own_axes = ("true_half", "stage", "offload")
    needs_gpu = True
    wraps = DeepSpeed
    sets_up_jointly = True

    @staticmethod
    def refusal(case: Case, traits: ModelTraits, options: Options) -> str | None:
        if case.no_sync:
            return "DeepSpeedStrategy has no no_backward_sync"
        if traits.running_stats and case.precision != "fp32" and not options["true_half"]:
            return "running statistics beside 16-bit weights need true_half, which casts them"
        reason = Setup.refusal(case, traits, options)
        return reason or DeepSpeed.refusal(_as_deepspeed(case, options), traits)

    @staticmethod
    def keeps_masters(options: Options) -> bool:
        return True

    @staticmethod
    def checkpoint_offer(case: Case, options: Options) -> CheckpointOffer:
        return CheckpointOffer(after_skip=True)

    def __init__(self, job: Job, options: Options) -> None:
        from lightning.fabric.strategies import DeepSpeedStrategy

        super().__init__(job, options)
        recipe = recipe_of(job.case, DeepSpeed.options_of(_as_deepspeed(job.case, options)))
        # Fabric's loop steps the scheduler, whatever DeepSpeed has skipped.
        self.recipe = dataclasses.replace(recipe, schedules_skipped_steps=True)
        self._shapes = {name: tensor.shape for name, tensor in job.model.named_parameters()}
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

    def attach(self, model: Any, optimizer: Any) -> None:
        super().attach(model, optimizer)
        self._engine = self.fabric.strategy.model
        parameters: Tensors = dict(self.job.model.named_parameters(remove_duplicate=False))
        self._state = StateReader(self._engine, parameters, self._shapes, None, secondary_size=1)

    def update(self) -> float | None:
        self.optimizer.step()
        return None  # Fabric steps ZeRO's optimizer past the engine, which so learns no norm

    def masters(self) -> Tensors:
        return self._state.masters()

    def optimizer_state(self) -> OptimizerState:
        return self._state.optimizer_state()

    def working_weights(self) -> Tensors:
        return self._state.working_weights()

    def shard_ends(self) -> ShardEnds:
        return self._state.shard_ends()

    def loss_scale(self) -> float:
        return float(getattr(self._engine.optimizer, "loss_scale", 1.0))

    def read_checkpoint(self, path: Path) -> Checkpoint:
        return checkpoints.read(path, "own", self.options["stage"], self._order, TAG)

    def close(self) -> None:
        with self.running():
            self._engine.destroy()
