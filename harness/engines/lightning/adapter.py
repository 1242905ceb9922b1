"""Fabric's training loop, which is the same under every strategy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.case import Case
from harness.engines.lightning.deepspeed_setup import DeepSpeedSetup
from harness.engines.lightning.fsdp_setup import FSDPSetup
from harness.engines.lightning.gemini_setup import GeminiSetup
from harness.engines.lightning.setups import DDPSetup, ModelParallelSetup, Setup
from harness.engines.protocol import (
    Checkpoint,
    Engine,
    Job,
    OptimizerState,
    ShardEnds,
    Tensors,
    evaluating,
)
from harness.engines.recipe import CheckpointOffer
from harness.workload.objective import Batch
from harness.workload.traits import ModelTraits

SETUPS: dict[str, type[Setup]] = {
    "ddp": DDPSetup,
    "model_parallel": ModelParallelSetup,
    "gemini": GeminiSetup,
    "fsdp": FSDPSetup,
    "deepspeed": DeepSpeedSetup,
}
CHECKPOINT = "state.ckpt"  # a file or a folder, as the strategy has it


class Lightning(Engine):
    name = "lightning"
    library = "lightning"
    install_command = "pip install lightning"
    preload = (
        "lightning.fabric",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.distributed.tensor.parallel",
    )
    axes = {
        "strategy": tuple(SETUPS),
        "true_half": (False, True),
        "joint_setup": (False, True),
        "gradient_as_bucket_view": (False, True),
        "tensor_parallel_size": (1, 2),
        "stage": (2, 1, 3),
        "offload": (False, True),
    }
    mode_axes = ("strategy",)
    smoke_variants = ({"strategy": "deepspeed", "stage": 3},)
    tries_any_reentrance = True

    @classmethod
    def _setup_of(cls, case: Case) -> type[Setup]:
        return SETUPS[str(cls.options_of(case)["strategy"])]

    @classmethod
    def libraries(cls, case: Case) -> tuple[str, ...]:
        wrapped = cls._setup_of(case).wraps
        return (cls.library, wrapped.library) if wrapped else (cls.library,)

    @classmethod
    def preload_for(cls, case: Case) -> tuple[str, ...]:
        wrapped = cls._setup_of(case).wraps
        return (*cls.preload, *wrapped.preload) if wrapped else cls.preload

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        return cls._setup_of(case).needs_gpu

    @classmethod
    def keeps_masters(cls, case: Case) -> bool:
        return cls._setup_of(case).keeps_masters(cls.options_of(case))

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        options = cls.options_of(case)
        setup = SETUPS[str(options["strategy"])]
        for name, (default, *_) in cls.axes.items():
            if options[name] != default and name not in (*cls.mode_axes, *setup.own_axes):
                return f"{name} does not apply to strategy={options['strategy']}"
        return setup.refusal(case, traits, options)

    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        options = cls.options_of(case)
        return SETUPS[str(options["strategy"])].unsupported(case, options)

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return cls._setup_of(case).checkpoint_offer(case, cls.options_of(case))

    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        if wrapped := cls._setup_of(case).wraps:
            wrapped.prepare(case, backend)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._setup = setup = self._setup_of(job.case)(job, self.options)
        self.fabric, self.recipe, self.placement = setup.fabric, setup.recipe, setup.placement
        with setup.running():
            if self.options["joint_setup"] or setup.sets_up_jointly:
                optimizer = setup.build_optimizer()
                self.scheduler = job.optimizer.scheduler(optimizer)
                self.model, self.optimizer = self.fabric.setup(job.model, optimizer)
            else:
                self.model = self.fabric.setup_module(job.model)
                optimizer = setup.build_optimizer()
                self.scheduler = job.optimizer.scheduler(optimizer)
                self.optimizer = self.fabric.setup_optimizers(optimizer)
        setup.attach(self.model, self.optimizer)

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        with self._setup.running():
            self._accumulate(micro_batches)
            norm = self._setup.update()
            self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return norm

    def _accumulate(self, micro_batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(micro_batches, 1):
            if self.job.case.no_sync:
                with self.fabric.no_backward_sync(self.model, enabled=number < len(micro_batches)):
                    self._backward(batch, len(micro_batches))
            else:
                self._backward(batch, len(micro_batches))

    def _backward(self, batch: Batch, micro_batches: int) -> None:
        self.fabric.backward(self.job.objective(self.model, batch) / micro_batches)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with self._setup.running(), evaluating(self.model):
            self.job.objective(self.model, micro_batches[0])
        return True

    def masters(self) -> Tensors:
        return self._setup.masters()

    def optimizer_state(self) -> OptimizerState:
        return self._setup.optimizer_state()

    def working_weights(self) -> Tensors:
        return self._setup.working_weights()

    def shard_ends(self) -> ShardEnds:
        return self._setup.shard_ends()

    def loss_scale(self) -> float:
        return self._setup.loss_scale()

    def _stateful(self) -> dict[str, Any]:
        """What Fabric is to save, and to restore in place. It saves nothing unasked."""
        state = {"model": self.model, "optimizer": self.optimizer}
        if self.scheduler is not None:
            state["scheduler"] = self.scheduler
        if self._setup.scaler is not None:
            state["scaler"] = self._setup.scaler
        return state

    def save(self, directory: Path) -> None:
        with self._setup.running():
            self.fabric.save(directory / CHECKPOINT, self._stateful())

    def load(self, directory: Path) -> None:
        with self._setup.running():
            self.fabric.load(directory / CHECKPOINT, self._stateful())

    def load_plain(self, file: Path) -> None:
        self.fabric.load(file, {"model": self.model, "optimizer": self.optimizer})

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        return self._setup.read_checkpoint(directory / CHECKPOINT)

    def set_aside(self) -> dict[str, Any]:
        scheduler = {} if self.scheduler is None else {"scheduler": self.scheduler.state_dict()}
        return self._setup.set_aside() | scheduler

    def put_back(self, part: str, kept: Any) -> None:
        if part == "scheduler":
            self.scheduler.load_state_dict(kept)
        else:
            self._setup.put_back(part, kept)

    def close(self) -> None:
        self._setup.close()
