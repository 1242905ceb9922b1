"""The training loop that torch's own engines leave to their users."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from harness.engines.protocol import Engine, Job, evaluating
from harness.workload.objective import Batch


class TorchLoop(Engine):
    """Subclasses set `model` and call `use_optimizer`."""

    # One tuple for all of torch's engines, so that they share a forkserver.
    preload = (
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.distributed.tensor.parallel",
    )
    tries_any_reentrance = True

    model: nn.Module

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.scaler = self.build_scaler()

    def build_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(
            self.job.env.device.type,
            init_scale=self.job.loss_scaling.initial,
            growth_interval=self.job.loss_scaling.growth_interval,
            enabled=self.job.case.precision == "fp16",
        )

    def use_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.scheduler = self.job.optimizer.scheduler(optimizer)

    def sharded_scaler(self) -> torch.amp.GradScaler:
        """A scaler that asks every rank whether it saw an overflow."""
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        return ShardedGradScaler(
            self.job.env.device.type,
            init_scale=self.job.loss_scaling.initial,
            growth_interval=self.job.loss_scaling.growth_interval,
            enabled=self.job.case.precision == "fp16",
            process_group=None,
        )

    @abstractmethod
    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        """Holds back the reduction of the micro-batch that runs inside."""

    def before_micro_batch(self, last: bool) -> None:
        """For engines that are told where an accumulated step ends."""

    def clip(self, max_norm: float) -> Tensor:
        return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.job.env.device.type, self.recipe.compute, self.recipe.autocast)

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(micro_batches, 1):
            last = number == len(micro_batches)
            self.before_micro_batch(last)
            held_back = self.job.case.no_sync and not last
            with self.no_sync() if held_back else contextlib.nullcontext():
                with self.autocast():
                    loss = self.job.objective(self.model, batch)
                self.scaler.scale(loss / len(micro_batches)).backward()

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self.accumulate(micro_batches)
        norm = None
        if self.job.case.clip is not None:
            self.scaler.unscale_(self.optimizer)
            norm = self.clip(self.job.case.clip).item()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return norm

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with evaluating(self.model), self.autocast():
            self.job.objective(self.model, micro_batches[0])
        return True

    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    def loop_state(self) -> dict[str, object]:
        """What the user's loop has to save beside the model and the optimizer."""
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {"scaler": self.scaler.state_dict(), "scheduler": scheduler}

    def load_loop_state(self, state: dict) -> None:
        self.scaler.load_state_dict(state["scaler"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
