"""What differs between Fabric's strategies: how each is launched, stepped and saved."""

import contextlib
from pathlib import Path
from typing import Any, ClassVar

import torch

from harness.case import Case, Options
from harness.engines.optimizer_names import optimizer_order, state_by_name
from harness.engines.protocol import Checkpoint, Job
from harness.engines.reader import number_of
from harness.engines.recipe import Placement, Recipe
from harness.ranks import DistEnv
from harness.workload.objective import DTYPES


def launch(env: DistEnv, strategy: Any, *plugins: Any, precision: str | None = None) -> Any:
    """A Fabric on ranks that are running already, as under torchrun."""
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    # Fabric counts these, and reads only its own rank's.
    gpus = [torch.device("cuda", index) for index in range(env.world_size)]
    strategy.parallel_devices = gpus if env.device.type == "cuda" else [env.device] * len(gpus)
    fabric = Fabric(
        strategy=strategy, precision=precision, plugins=[TorchElasticEnvironment(), *plugins]
    )
    fabric.launch()
    return fabric


class StrategySetup:
    """One strategy on one rank. The constructor launches `fabric` and sets `recipe`."""

    sets_up_jointly: ClassVar[bool] = False  # whatever `joint_setup` says
    fabric: Any
    recipe: Recipe

    @staticmethod
    def unsupported(case: Case, options: Options) -> str | None:
        return None

    @staticmethod
    def prepare(backend: str) -> None:
        """As `Engine.prepare`."""

    def __init__(self, job: Job, options: Options) -> None:
        self.job = job
        self.options = options
        self.placement = Placement(job.env.rank, job.env.world_size)
        self._order = optimizer_order(job.optimizer, job.model)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.fabric.strategy.precision, "scaler", None)

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Around every call that sets up, runs, saves or loads the model."""
        return contextlib.nullcontext()

    def build_optimizer(self) -> torch.optim.Optimizer:
        return self.job.optimizer.build(self.job.model.named_parameters())

    def update(self, model: Any, optimizer: Any) -> float | None:
        """Clips and steps. Returns the gradient norm that the strategy reports."""
        norm = None
        if self.job.case.clip is not None:
            # Fabric's default would raise on the very overflow that a loss scaler is there to skip.
            norm = self.fabric.clip_gradients(
                model, optimizer, max_norm=self.job.case.clip, error_if_nonfinite=False
            )
        optimizer.step()
        return number_of(norm)

    def read_checkpoint(self, path: Path) -> Checkpoint:
        saved = torch.load(path, "cpu", weights_only=True)
        return Checkpoint(saved["model"], state_by_name(saved["optimizer"], self._order))

    def close(self) -> None:
        """Fabric's own strategies leave nothing behind."""


def precision_flag(case: Case, options: Options) -> str:
    if case.precision == "fp32":
        return "32-true"
    bits = {"fp16": "16", "bf16": "bf16"}[case.precision]
    return f"{bits}-{'true' if options['true_half'] else 'mixed'}"


def recipe_of(case: Case, options: Options) -> Recipe:
    compute = DTYPES[case.precision]
    is_ddp = options["strategy"] == "ddp"
    stored = compute if options["true_half"] else torch.float32
    return Recipe(
        compute=compute,
        autocast=stored != compute,
        reduction=stored,
        accumulation=stored,
        buffers=stored,
        masters=stored,
        optimizer_state=stored,
        broadcasts_buffers=is_ddp,
        rebuilds_buckets=is_ddp,
        skips_nonfinite=precision_flag(case, options) == "16-mixed",
    )
