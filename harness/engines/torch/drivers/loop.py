"""The training loop that torch's own engines leave to their users."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.engines.layouts import layout_of
from harness.engines.protocol import Engine, Job, evaluating
from harness.engines.reader import number_of
from harness.workload.objective import Batch


class TorchLoop(Engine):
    """Subclasses set `model` and call `use_optimizer`."""

    model: nn.Module

    def __init__(self, job: Job) -> None:
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        super().__init__(job)
        sharded = functools.partial(ShardedGradScaler, process_group=None)
        self.scaler = (sharded if self.has_sharded_scaler() else torch.amp.GradScaler)(
            job.env.device.type,
            init_scale=job.loss_scaling.initial,
            growth_interval=job.loss_scaling.growth_interval,
            enabled=job.case.precision == "fp16",
        )

    def has_sharded_scaler(self) -> bool:
        """One that asks every rank whether it saw an overflow."""
        return False

    def use_optimizer(
        self, optimizer: torch.optim.Optimizer, pipeline: tuple[int, ...] = ()
    ) -> None:
        self.optimizer = optimizer
        self._called: Any = self.model
        if self.job.case.compile == "model":
            self._called = torch.compile(self.model)
        self.use_layout(layout_of(self.model, optimizer, scaler=self.scaler, pipeline=pipeline))
        self.scheduler = self.job.optimizer.scheduler(optimizer)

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
                    loss = self.job.objective(self._called, batch)
                self.scaler.scale(loss / len(micro_batches)).backward()

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self.accumulate(micro_batches)
        norm = None
        if self.job.case.clip is not None:
            self.scaler.unscale_(self.optimizer)
            norm = self.clip(self.job.case.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return number_of(norm)

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with evaluating(self.model), self.autocast():
            self.job.objective(self._called, micro_batches[0])
        return True

    def loop_state(self) -> dict[str, object]:
        """What the user's loop has to save beside the model and the optimizer."""
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {"scaler": self.scaler.state_dict(), "scheduler": scheduler}

    def save_generator(self, directory: Path) -> None:
        if self.job.case.dropout:
            torch.save(self._generator.get_rng_state(), self._generator_file(directory))

    def load_generator(self, directory: Path) -> None:
        """A rank that the saving run did not have keeps its own."""
        if (file := self._generator_file(directory)).exists():
            self._generator.set_rng_state(torch.load(file, weights_only=True))

    @property
    def _generator(self) -> Any:
        return torch.cuda if self.job.env.device.type == "cuda" else torch

    def _generator_file(self, directory: Path) -> Path:
        return directory / f"generator_{self.job.env.rank}.pt"

    def load_loop_state(self, state: dict) -> None:
        self.scaler.load_state_dict(state["scaler"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
