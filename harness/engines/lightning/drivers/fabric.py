"""Fabric's training loop, which is the same under every strategy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.case import Case
from harness.engines.layouts import layout_of
from harness.engines.lightning.declarations import fabric as declared
from harness.engines.lightning.drivers.ddp_setup import DDPSetup
from harness.engines.lightning.drivers.deepspeed_setup import DeepSpeedSetup
from harness.engines.lightning.drivers.fsdp_setup import FSDPSetup
from harness.engines.lightning.drivers.gemini_setup import GeminiSetup
from harness.engines.lightning.drivers.model_parallel_setup import ModelParallelSetup
from harness.engines.lightning.drivers.setup import StrategySetup
from harness.engines.protocol import Checkpoint, Engine, Job, evaluating
from harness.workload.objective import Batch

SETUPS: dict[str, type[StrategySetup]] = {
    "ddp": DDPSetup,
    "model_parallel": ModelParallelSetup,
    "gemini": GeminiSetup,
    "fsdp": FSDPSetup,
    "deepspeed": DeepSpeedSetup,
}
CHECKPOINT = "state.ckpt"  # a file or a folder, as the strategy has it


class Lightning(declared.Lightning, Engine):
    @classmethod
    def _setup_of(cls, case: Case) -> type[StrategySetup]:
        return SETUPS[str(cls.options_of(case)["strategy"])]

    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        return cls._setup_of(case).unsupported(case, cls.options_of(case))

    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        cls._setup_of(case).prepare(backend)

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
        # These are the strategy's own model and optimizer, inside Fabric's wrappers.
        wrapped, optimizer = self.model._forward_module, self.optimizer.optimizer
        self.use_layout(layout_of(wrapped, optimizer, scaler=setup.scaler))

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        with self._setup.running():
            self._accumulate(micro_batches)
            norm = self._setup.update(self.model, self.optimizer)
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

    def close(self) -> None:
        self._setup.close()
