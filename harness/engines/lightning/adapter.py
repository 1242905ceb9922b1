"""Fabric's training loop, which is the same under every strategy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.case import Case
from harness.engines.colossalai_adam import prepare_hybrid_adam
from harness.engines.colossalai_gemini import ColossalGemini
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
    }
    mode_axes = ("strategy",)
    tries_any_reentrance = True

    @classmethod
    def _uses_gemini(cls, case: Case) -> bool:
        return cls.options_of(case)["strategy"] == "gemini"

    @classmethod
    def libraries(cls, case: Case) -> tuple[str, ...]:
        return (cls.library, ColossalGemini.library) if cls._uses_gemini(case) else (cls.library,)

    @classmethod
    def preload_for(cls, case: Case) -> tuple[str, ...]:
        return (*cls.preload, *ColossalGemini.preload) if cls._uses_gemini(case) else cls.preload

    @classmethod
    def keeps_masters(cls, case: Case) -> bool:
        return not cls.options_of(case)["true_half"]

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
        options = cls.options_of(case)
        return CheckpointOffer(
            forms=("full",) if options["strategy"] == "model_parallel" else (),
            after_skip=case.precision == "fp16" and not options["true_half"],
            from_torch=True,
            other_world_size=True,
        )

    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        if cls._uses_gemini(case):
            prepare_hybrid_adam(backend)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._setup = setup = SETUPS[str(self.options["strategy"])](job, self.options)
        self.fabric, self.recipe, self.placement = setup.fabric, setup.recipe, setup.placement
        if self.options["joint_setup"]:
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
        for number, batch in enumerate(micro_batches, 1):
            if self.job.case.no_sync:
                with self.fabric.no_backward_sync(self.model, enabled=number < len(micro_batches)):
                    self._backward(batch, len(micro_batches))
            else:
                self._backward(batch, len(micro_batches))
        norm = self._setup.update()
        self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return norm

    def _backward(self, batch: Batch, micro_batches: int) -> None:
        self.fabric.backward(self.job.objective(self.model, batch) / micro_batches)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with evaluating(self.model):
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
        if getattr(self.fabric.strategy.precision, "scaler", None) is not None:
            state["scaler"] = self.fabric.strategy.precision.scaler
        return state

    def save(self, directory: Path) -> None:
        self.fabric.save(directory / CHECKPOINT, self._stateful())

    def load(self, directory: Path) -> None:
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
