"""FSDPStrategy, with a unit for each block."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from harness.case import Case, Options
from harness.engines import fsdp_state, wrap_units
from harness.engines.checkpoint_files import read_file_or_shards
from harness.engines.distributed_checkpoint import read_shards
from harness.engines.fsdp import FSDP
from harness.engines.lightning.setups import Setup, launch, precision_flag
from harness.engines.protocol import Checkpoint, Job, OptimizerState, ShardEnds, Tensors
from harness.engines.recipe import DTYPES, Recipe
from harness.workload.traits import ModelTraits


def _wrap(traits: ModelTraits) -> str:
    """Every rank must run the same units."""
    return "root" if traits.routed else "blocks"


class FSDPSetup(Setup):
    own_axes = ("true_half", "joint_setup", "offload")
    needs_gpu = True

    @staticmethod
    def refusal(case: Case, traits: ModelTraits, options: Options) -> str | None:
        if traits.running_stats and case.precision != "fp32":
            return "FSDPPrecision leaves batch norm in fp32, beside 16-bit weights"
        own = {"wrap": _wrap(traits), "cpu_offload": options["offload"]}
        as_torch = dataclasses.replace(case, options=own)
        return FSDP.refusal(as_torch, traits) or Setup.refusal(case, traits, options)

    def __init__(self, job: Job, options: Options) -> None:
        from lightning.fabric.strategies import FSDPStrategy
        from torch.distributed.fsdp.wrap import CustomPolicy

        super().__init__(job, options)
        case, wrap = job.case, _wrap(job.traits)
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
        return self.job.optimizer.build((fsdp_state.plain_name(name), p) for name, p in named)

    def attach(self, model: Any, optimizer: Any) -> None:
        super().attach(model, optimizer)
        self._fsdp = model._forward_module

    def masters(self) -> Tensors:
        return fsdp_state.masters(self._fsdp)

    def optimizer_state(self) -> OptimizerState:
        return fsdp_state.optimizer_state(self._fsdp, self.optimizer.optimizer)

    def working_weights(self) -> Tensors:
        return fsdp_state.working_weights(self._fsdp)

    def shard_ends(self) -> ShardEnds:
        return fsdp_state.shard_ends(self._fsdp)

    def read_checkpoint(self, path: Path) -> Checkpoint:
        saved = read_shards(path) if path.is_dir() else read_file_or_shards(path)
        return Checkpoint(saved["model"], saved["optimizer"].get("state", {}))
