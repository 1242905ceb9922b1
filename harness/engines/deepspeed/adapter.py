"""Builds a DeepSpeed engine for a job, steps it, saves it and loads it."""

import copy
import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.case import Case, Options
from harness.engines.deepspeed import checkpoints
from harness.engines.deepspeed.config import build_config
from harness.engines.deepspeed.loop import train_step
from harness.engines.deepspeed.options import AXES, casts_weights, recipe_of, with_cast_buffers
from harness.engines.deepspeed.pinned import PINNED
from harness.engines.deepspeed.pipeline import Pipeline
from harness.engines.deepspeed.process_state import ProcessState
from harness.engines.deepspeed.refusals import refusals
from harness.engines.deepspeed.state import StateReader
from harness.engines.deepspeed.users_config import read_config
from harness.engines.deepspeed.validation import config_fault, ignored_keys
from harness.engines.optimizer_names import optimizer_order
from harness.engines.protocol import (
    Checkpoint,
    Engine,
    Job,
    evaluating,
)
from harness.engines.recipe import CheckpointOffer
from harness.engines.standins import deepspeed_accelerator
from harness.engines.through_state import ReadsThroughState
from harness.workload.objective import Batch
from harness.workload.traits import ModelTraits


class DeepSpeed(ReadsThroughState, Engine):
    name = "deepspeed"
    library = "deepspeed"
    install_command = "DS_BUILD_OPS=0 pip install deepspeed"
    preload = (
        "deepspeed",
        "deepspeed.runtime.zero.stage3",
        "deepspeed.utils.zero_to_fp32",
        "harness.engines.deepspeed.preloaded",
    )
    axes = AXES
    mode_axes = ("stage", "pipeline")
    pinned = PINNED
    tries_any_reentrance = True

    @classmethod
    def keeps_masters(cls, case: Case) -> bool:
        return not cls.options_of(case)["bf16_optimizer_states"]

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        return next(refusals(case, cls.options_of(case), traits), None)

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return checkpoints.offer(case, cls.options_of(case))

    @classmethod
    def read_config(
        cls, path: str, flags: Mapping[str, Any], options: Options, elements: int
    ) -> dict[str, Any]:
        return read_config(path, flags, options, elements)

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        own = cls.options_of(case)
        casts = casts_weights(case, own) and own["buffer_dtype"] == "weights"
        helps = casts and traits.running_stats and not case.unmended
        return ["data_types.buffer_dtype is the weights', as batch norm needs"] * helps

    @classmethod
    def fitted(cls, case: Case, traits: ModelTraits) -> Case:
        is_cast = casts_weights(case, cls.options_of(case))
        return with_cast_buffers(case) if traits.running_stats and is_cast else case

    @classmethod
    def config_fault(cls, case: Case, traits: ModelTraits) -> str | None:
        return config_fault(case, cls.options_of(case), traits.elements)

    @classmethod
    def config_notes(cls, case: Case) -> Sequence[str]:
        assert case.engine_config
        return list(ignored_keys(case.engine_config))

    def __init__(self, job: Job) -> None:
        import deepspeed

        super().__init__(job)
        deepspeed_accelerator.install(job.env.device)
        deepspeed.init_distributed(job.env.backend, auto_mpi_discovery=False)
        self.recipe = recipe_of(job.case, self.options)
        self._order = optimizer_order(job.optimizer, job.model)
        shapes = {name: tensor.shape for name, tensor in job.model.named_parameters()}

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

        optimizer = job.optimizer.build(local.named_parameters())
        config = build_config(job.case, self.options, job.loss_scaling, job.traits.elements)
        self._loads_universal = job.reshards and self.options["stage"] != 0
        if self._loads_universal:
            config["checkpoint"] = {"load_universal": True}
        self._process_state = ProcessState()
        with self._process_state.in_place():
            self.engine, _, _, self.scheduler = deepspeed.initialize(
                model=model,
                optimizer=optimizer,
                lr_scheduler=job.optimizer.scheduler(optimizer),
                config=config,
            )
        self._grad_scaler = self._configure_grad_scaler()
        self._state = StateReader(
            self.engine,
            dict(local.named_parameters(remove_duplicate=False)),
            shapes,
            stages=self._pipeline and self._pipeline.stages,
            secondary_size=int(self.options["zero_hpz_partition_size"]),
        )

    def _configure_grad_scaler(self) -> torch.amp.GradScaler | None:
        """Under fp16 autocast DeepSpeed makes a GradScaler, for which its config has no keys."""
        if not self.recipe.autocast or self.job.case.precision != "fp16":
            return None
        scaler = self.engine.torch_autocast_z0_gradscaler
        scaler = scaler or self.engine.optimizer.torch_autocast_gradscaler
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
        norm = self.engine.get_global_grad_norm()
        return None if norm is None else float(norm)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with self._process_state.in_place(), evaluating(self.engine):
            if self._pipeline:
                self.engine.eval_batch(iter(micro_batches))
            else:
                self._loss_of_batch(micro_batches[0])
        return True

    def loss_scale(self) -> float:
        if self._grad_scaler:
            return self._grad_scaler.get_scale()
        return float(getattr(self.engine.optimizer, "loss_scale", 1.0))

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
        return checkpoints.read(directory, form, self.options["stage"], self._order)

    def set_aside(self) -> dict[str, Any]:
        if self._grad_scaler:
            return {"loss scale": copy.deepcopy(self._grad_scaler.state_dict())}
        return {}

    def put_back(self, part: str, kept: Any) -> None:
        if part != "loss scale" or self._grad_scaler is None:
            raise KeyError(part)
        self._grad_scaler.load_state_dict(kept)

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
