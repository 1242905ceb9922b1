"""What ColossalAI's engines share: the Booster's training loop and its checkpoints."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from harness.engines.checkpoint_files import read_file_or_shards
from harness.engines.colossalai.drivers.late_gathers import LateGathers
from harness.engines.colossalai.standins import cpu_device
from harness.engines.optimizer_names import optimizer_order, state_by_name
from harness.engines.protocol import Checkpoint, Engine, Job, LossScaling, evaluating
from harness.workload.objective import Batch

SHARD_MB = 2**-11  # so that even the smallest model fills several files


def scaler_arguments(scaling: LossScaling) -> dict[str, Any]:
    return {
        "initial_scale": scaling.initial,
        "growth_interval": scaling.growth_interval,
        "hysteresis": 1,
    }


class BoosterEngine(Engine):
    """Subclasses build a plugin and an optimizer, and call `boost`."""

    loads_strictly = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        cpu_device.install_accelerator(job.env.device)
        if job.case.init != "plain":
            from colossalai.lazy import LazyInitContext

            with LazyInitContext():
                job.model  # noqa: B018
        self.order = optimizer_order(job.optimizer, job.model)

    def boost(
        self, plugin: Any, optimizer: torch.optim.Optimizer, mixed_precision: Any = None
    ) -> None:
        from colossalai.booster import Booster

        self.booster = Booster(plugin=plugin, mixed_precision=mixed_precision)
        self.model, self.optimizer, _, _, self.scheduler = self.booster.boost(
            self.job.model, optimizer, lr_scheduler=self.job.optimizer.scheduler(optimizer)
        )
        if self.job.case.init == "lazy_loaded":
            with tempfile.TemporaryDirectory() as folder:
                torch.save(self.job.pretrained, file := f"{folder}/pretrained.bin")
                self.booster.load_model(self.model, file, strict=self.loads_strictly)
        withholds = self.job.case.unmended and self.options.get("overlap_allgather")
        self.gathers = LateGathers(self.job.model.parameters() if withholds else ())

    def loss_of(self, batch: Batch) -> torch.Tensor:
        return self.job.objective(self.model, batch)

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(micro_batches, 1):
            with contextlib.ExitStack() as stack:
                if self.job.case.no_sync and number < len(micro_batches):
                    stack.enter_context(self.booster.no_sync(self.model, self.optimizer))
                loss = self.loss_of(batch) / len(micro_batches)
                self.booster.backward(loss, self.optimizer)

    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self.gathers.withhold()
        self.accumulate(micro_batches)
        self.gathers.before_step()
        norm = self.update()
        self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return norm

    def update(self) -> float | None:
        """Clips and steps. Returns the gradient norm that the engine reports."""
        self.optimizer.step()
        return self.optimizer.get_grad_norm()

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        self.gathers.withhold()
        with evaluating(self.model):
            self.loss_of(micro_batches[0])
        return True

    def _paths(self, directory: Path) -> tuple[Path, Path]:
        """Of the model and of the optimizer."""
        form = self.job.case.checkpoint_form
        if "sharded" in form:
            return directory / "model", directory / "optimizer"
        suffix = "safetensors" if form == "safetensors" else "pt"
        return directory / f"model.{suffix}", directory / "optimizer.pt"

    def save(self, directory: Path) -> None:
        self.gathers.withhold()
        model, optimizer = map(str, self._paths(directory))
        form = self.job.case.checkpoint_form
        shards = {"shard": True, "size_per_shard": SHARD_MB} if "sharded" in form else {}
        self.booster.save_model(self.model, model, use_safetensors="safetensors" in form, **shards)
        self.booster.save_optimizer(self.optimizer, optimizer, **shards)
        if self.scheduler is not None:
            self.booster.save_lr_scheduler(self.scheduler, str(directory / "scheduler.pt"))

    def load(self, directory: Path) -> None:
        self._load(*self._paths(directory))
        if self.scheduler is not None:
            self.booster.load_lr_scheduler(self.scheduler, str(directory / "scheduler.pt"))

    def load_weights(self, directory: Path) -> None:
        model, _ = self._paths(directory)
        self.booster.load_model(self.model, str(model), strict=self.loads_strictly)

    def load_plain(self, file: Path) -> None:
        paths = {}
        for part, state in torch.load(file, "cpu", weights_only=True).items():
            paths[part] = file.with_name(f"plain_{part}_{self.job.env.rank}.pt")
            torch.save(state, paths[part])
        self._load(**paths)

    def _load(self, model: Path, optimizer: Path) -> None:
        self.gathers.withhold()
        self.booster.load_model(self.model, str(model), strict=self.loads_strictly)
        self.booster.load_optimizer(self.optimizer, str(optimizer))

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        model, optimizer = map(read_file_or_shards, self._paths(directory))
        if "sharded" in self.job.case.checkpoint_form:
            optimizer = {"state": optimizer}
        return Checkpoint(model, state_by_name(optimizer, self.order))
