"""What ColossalAI's engines share: the Booster's training loop and its checkpoints."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from harness.engines.optimizer_names import optimizer_order, state_by_name
from harness.engines.protocol import Checkpoint, Engine, Job, LossScaling
from harness.engines.standins import colossalai_accelerator
from harness.workload.objective import Batch


def scaler_arguments(scaling: LossScaling) -> dict[str, Any]:
    return {
        "initial_scale": scaling.initial,
        "growth_interval": scaling.growth_interval,
        "hysteresis": 1,
    }


class BoosterEngine(Engine):
    """Subclasses build a plugin and an optimizer, and call `boost`."""

    library = "colossalai"
    install_command = "pip install colossalai==0.5.0"
    preload: ClassVar[tuple[str, ...]] = ("colossalai.booster.plugin",)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        colossalai_accelerator.install(job.env.device)
        self.order = optimizer_order(job.optimizer, job.model)

    @property
    def scaler_arguments(self) -> dict[str, Any]:
        return scaler_arguments(self.job.loss_scaling)

    def boost(
        self, plugin: Any, optimizer: torch.optim.Optimizer, mixed_precision: Any = None
    ) -> None:
        from colossalai.booster import Booster

        self.booster = Booster(plugin=plugin, mixed_precision=mixed_precision)
        self.model, self.optimizer, _, _, self.scheduler = self.booster.boost(
            self.job.model, optimizer, lr_scheduler=self.job.optimizer.scheduler(optimizer)
        )

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(micro_batches, 1):
            with contextlib.ExitStack() as stack:
                if self.job.case.no_sync and number < len(micro_batches):
                    stack.enter_context(self.booster.no_sync(self.model, self.optimizer))
                loss = self.job.objective(self.model, batch) / len(micro_batches)
                self.booster.backward(loss, self.optimizer)

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self.accumulate(micro_batches)
        norm = self.update()
        self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return norm

    def update(self) -> float | None:
        """Clips and steps. Returns the gradient norm that the engine reports."""
        self.optimizer.step()
        return self.optimizer.get_grad_norm()

    def save(self, directory: Path) -> None:
        self.booster.save_model(self.model, str(directory / "model.pt"))
        self.booster.save_optimizer(self.optimizer, str(directory / "optimizer.pt"))
        if self.scheduler is not None:
            self.booster.save_lr_scheduler(self.scheduler, str(directory / "scheduler.pt"))

    def load(self, directory: Path) -> None:
        self.booster.load_model(self.model, str(directory / "model.pt"))
        self.booster.load_optimizer(self.optimizer, str(directory / "optimizer.pt"))
        if self.scheduler is not None:
            self.booster.load_lr_scheduler(self.scheduler, str(directory / "scheduler.pt"))

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        model = torch.load(directory / "model.pt", "cpu", weights_only=True)
        optimizer = torch.load(directory / "optimizer.pt", "cpu", weights_only=True)
        return Checkpoint(model, state_by_name(optimizer, self.order))
