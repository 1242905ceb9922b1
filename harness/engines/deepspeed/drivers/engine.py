"""Builds a DeepSpeed engine for a job, steps it, saves it and loads it."""

import dataclasses
import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.case import Case, Options
from harness.engines.deepspeed.declarations import engine as declared
from harness.engines.deepspeed.drivers import checkpoints, optimizers
from harness.engines.deepspeed.drivers.config import build_config
from harness.engines.deepspeed.drivers.config_validation import config_fault, ignored_keys
from harness.engines.deepspeed.drivers.loop import train_step
from harness.engines.deepspeed.drivers.optimizers import kernel_of
from harness.engines.deepspeed.drivers.pipeline import Pipeline
from harness.engines.deepspeed.drivers.precision import recipe_of
from harness.engines.deepspeed.drivers.process_state import ProcessState
from harness.engines.deepspeed.drivers.schedules import ConfiguredSchedule, CountedScheduler
from harness.engines.deepspeed.drivers.support import lacked_options
from harness.engines.deepspeed.drivers.zero_init import build_partitioned
from harness.engines.deepspeed.standins import accelerator, cpu_kernels, muon
from harness.engines.deepspeed.standins.cpu_kernels import lacking
from harness.engines.layouts import layout_of
from harness.engines.optimizer_names import optimizer_order
from harness.engines.protocol import (
    Checkpoint,
    Engine,
    Job,
    evaluating,
)
from harness.engines.reader import number_of
from harness.judge.snapshot import ParameterLayout
from harness.ranks import resolve_backend
from harness.workload.objective import Batch
from harness.workload.optimizer import OptimizerPlan
from harness.workload.traits import ModelTraits


class DeepSpeed(declared.DeepSpeed, Engine):
    @classmethod
    def read_config(
        cls, path: str, flags: Mapping[str, Any], options: Options, elements: int
    ) -> dict[str, Any]:
        """With torch's Adam in place of a kernel that cannot be built here."""
        settings = super().read_config(path, flags, options, elements)
        config = settings["engine_config"]
        kernel = kernel_of({**config.options, **settings["options"]})
        if kernel and "adam" in kernel and (reason := lacking(kernel, resolve_backend())):
            change = f"torch_adam: true, as {kernel} cannot be built here: {reason}"
            settings["engine_config"] = dataclasses.replace(
                config,
                options={**config.options, "torch_adam": True},
                changes=(*config.changes, change),
            )
        return settings

    @classmethod
    def config_fault(cls, case: Case, traits: ModelTraits) -> str | None:
        return config_fault(case, cls.options_of(case), traits.elements)

    @classmethod
    def lacked_options(cls, case: Case) -> Sequence[str]:
        return lacked_options(case, cls.options_of(case))

    @classmethod
    def config_notes(cls, case: Case) -> Sequence[str]:
        assert case.engine_config
        return list(ignored_keys(case.engine_config))

    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        if kernel := optimizers.kernel_of(cls.options_of(case)):
            cpu_kernels.prepare(kernel, backend)

    @classmethod
    def optimizer_plan(
        cls, case: Case, plan: OptimizerPlan, layout: ParameterLayout
    ) -> OptimizerPlan:
        return optimizers.plan_of(case, cls.options_of(case), plan, layout)

    def __init__(self, job: Job) -> None:
        import deepspeed

        super().__init__(job)
        accelerator.install(job.env.device)
        deepspeed.init_distributed(job.env.backend, auto_mpi_discovery=False)
        self.recipe = recipe_of(job.case, self.options)
        if job.case.init != "plain":
            config = build_config(job.case, self.options, job.loss_scaling, job.traits.elements)
            halves = build_partitioned(job, config)
            self.recipe = dataclasses.replace(self.recipe, buffers_like_weights=halves)
        self._order = optimizer_order(job.optimizer, job.model)

        if self.options["pipeline"] or self.options["zero_hpz_partition_size"] != 1:
            # An earlier engine's groups keep their sockets and threads until its cycles are freed.
            gc.collect()
        self._pipeline = None
        model = local = job.model
        if self.options["pipeline"]:
            self._pipeline = Pipeline(job.model, self.options, self._loss_of_output)
            model, local = self._pipeline.module, self._pipeline.local_blocks()
            self.placement = self._pipeline.placement
            self.modules = dict(local.named_modules())
        if self.options["leaf_module"]:
            for leaf in _leaves(model, job.traits.routed):
                deepspeed.utils.set_z3_leaf_module(leaf, True)

        config = build_config(job.case, self.options, job.loss_scaling, job.traits.elements)
        config |= optimizers.sections_of(self.options, job.optimizer)
        self._loads_universal = job.reshards and self.options["stage"] != 0
        if self._loads_universal:
            config["checkpoint"] = {"load_universal": True}
        self._process_state = ProcessState()
        with self._process_state.in_place():
            self.engine, _, _, self.scheduler = deepspeed.initialize(
                model=model, config=config, **self._optimizer_arguments(local)
            )
        if job.case.compile == "model":
            self.engine.compile(backend="inductor")
        if isinstance(schedule := job.optimizer.schedule, ConfiguredSchedule):
            self.scheduler = CountedScheduler(self.scheduler, schedule.head_start)
        self.use_layout(layout_of(self.engine, scaler=self._configure_grad_scaler(), plain=local))

    def _optimizer_arguments(self, model: nn.Module) -> dict[str, Any]:
        """For `initialize`: what the config leaves to the client."""
        plan, device = self.job.optimizer, self.job.env.device
        schedules = plan.scheduled and plan.schedule is None
        if self.options["optimizer_type"] == "client":
            optimizer = plan.build(model.named_parameters())
            scheduler = plan.scheduler(optimizer) if schedules else None
            return {"optimizer": optimizer, "lr_scheduler": scheduler}
        if kernel := optimizers.kernel_of(self.options):
            cpu_kernels.install(kernel, device)
        if self.options["optimizer_type"] == "Muon":
            muon.install(device)
        groups = optimizers.parameter_groups(plan, model.named_parameters())
        return {"model_parameters": groups, "lr_scheduler": plan.scheduler if schedules else None}

    def _configure_grad_scaler(self) -> torch.amp.GradScaler | None:
        """Under fp16 autocast DeepSpeed makes a GradScaler, for which its config has no keys."""
        if not self.recipe.autocast or self.job.case.precision != "fp16":
            return None
        scaler = getattr(self.engine, "torch_autocast_z0_gradscaler", None)
        scaler = scaler or getattr(self.engine.optimizer, "torch_autocast_gradscaler", None)
        if scaler is None:  # the judge then finds the loss unscaled
            return None
        scaling = self.job.loss_scaling
        settings = {"scale": scaling.initial, "growth_interval": scaling.growth_interval}
        scaler.load_state_dict(scaler.state_dict() | settings)
        return scaler

    def _share(self, loss: Tensor) -> Tensor:
        """An engine that sums over ranks leaves their mean to the user."""
        summed = self.options["gradient_allreduce_op"] == "sum"
        return loss / self.placement.data_size if summed else loss

    def _loss_of_output(self, output: Any, label: Any) -> Tensor:
        return self._share(self.job.objective.of_output(output, label))

    def _loss_of_batch(self, batch: Batch) -> Tensor:
        model = self.engine if self.options["forward"] == "engine" else self.engine.module
        return self._share(self.job.objective(model, batch))

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        with self._process_state.in_place():
            if self._pipeline:
                self.engine.train_batch(iter(micro_batches))
            else:
                case = self.job.case
                train_step(self.engine, case, self.options, self._loss_of_batch, micro_batches)
        return number_of(self.engine.get_global_grad_norm())

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with self._process_state.in_place(), evaluating(self.engine):
            if self._pipeline:
                self.engine.eval_batch(iter(micro_batches))
            else:
                self._loss_of_batch(micro_batches[0])
        return True

    def save(self, directory: Path) -> None:
        with self._process_state.in_place():
            self.engine.save_checkpoint(str(directory), checkpoints.TAG)
            if self.job.case.checkpoint_form == "full":
                self.engine.save_16bit_model(str(directory), checkpoints.FULL_FILE)

    def load(self, directory: Path) -> None:
        self._load(directory)

    def load_weights(self, directory: Path) -> None:
        self._load(directory, load_module_only=True)

    def _load(self, directory: Path, **arguments: Any) -> None:
        tag = checkpoints.TAG
        if self._loads_universal:
            if self.job.env.rank == 0:
                checkpoints.make_universal(directory)
            dist.barrier()
            tag = checkpoints.UNIVERSAL_TAG
        with self._process_state.in_place():
            path, _ = self.engine.load_checkpoint(str(directory), tag, **arguments)
        if path is None:
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {directory}")

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        if self._pipeline:
            return Checkpoint(self._pipeline.read_layers(directory / checkpoints.TAG), None)
        form = self.job.case.checkpoint_form
        # These lay their state out in ways of their own.
        is_own = optimizers.kernel_of(self.options) or self.options["optimizer_type"] == "Muon"
        order = None if is_own else self._order
        return checkpoints.read(directory, form, self.options["stage"], order)

    def close(self) -> None:
        from deepspeed.utils import groups

        with self._process_state.in_place():
            self.engine.destroy()
            secondary = groups._get_zero_param_intra_parallel_group()
        if self._pipeline:
            # The last stage keeps graphs whose hooks hold the engine: a cycle that gc cannot see.
            self.engine.loss = None
            self.engine.pipe_buffers.clear()
        joined = self._pipeline.process_groups() if self._pipeline else [secondary]
        for group in filter(None, joined):
            dist.destroy_process_group(group)


def _leaves(model: nn.Module, routed: bool) -> list[nn.Module]:
    """The blocks that keep a list of experts, or the layers in lists, or else the last block."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if routed:
        leaves = [module for module in model.modules() if set(module.children()) & set(lists)]
    else:
        leaves = [layer for layers in lists for layer in layers]
    blocks = [block for block in model.children() if list(block.parameters())]
    return leaves or blocks[-1:] or [model]
