"""The driver of an engine, which uses the real library as its users would.

A driver's module must import without its library: import that inside methods, and name it in
`preload`.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.case import Case
from harness.engines import layout_protocol
from harness.engines.declarations import Declarations
from harness.engines.reader import Given, OptimizerState, Span, StateReader, Tensors, gradients_in
from harness.engines.recipe import Placement, Recipe
from harness.judge.slices import Region
from harness.judge.snapshot import ParameterLayout
from harness.ranks import DistEnv
from harness.topology import Groups
from harness.workload.objective import Batch, Objective
from harness.workload.optimizer import OptimizerPlan
from harness.workload.traits import ModelTraits


@dataclass(frozen=True)
class LossScaling:
    """For fp16. The scale halves at every overflow, with no hysteresis, and grows by doubling."""

    initial: float
    growth_interval: int


@dataclass(frozen=True)
class Job:
    """What one rank is to train."""

    case: Case
    env: DistEnv
    # Makes a new one: in fp32 on the rank's device, and alike on every rank. Under a lazy `init`
    # it only calls the builder, so that the driver can do that inside the engine's context.
    build_model: Callable[[], nn.Module]
    traits: ModelTraits
    objective: Objective
    optimizer: OptimizerPlan
    loss_scaling: LossScaling
    reshards: bool = False  # it will load what another number of ranks saved
    modules: dict[str, nn.Module] = field(default_factory=dict)  # of `model`, as it was built
    # Under a lazy `init`, the plain model's parameters and buffers, by each of their names.
    initial: Mapping[str, torch.Tensor] = field(default_factory=dict)
    saved_names: tuple[str, ...] = ()  # those of them that its state dict holds

    @functools.cached_property
    def model(self) -> nn.Module:
        """Built when it is first asked for, and the engine's to change."""
        model = self.build_model()
        self.modules.update(model.named_modules())
        return model

    @property
    def pretrained(self) -> Tensors:
        """The state dict that `lazy_loaded` loads."""
        return {name: self.initial[name] for name in self.saved_names}

    @torch.no_grad()
    def draw(self, name: str, parameter: torch.Tensor) -> None:
        """Initialises a parameter, sharded or not, with the plain one's mean and spread."""
        spread, mean = torch.std_mean(self.initial[name].float(), correction=0)
        parameter.normal_(mean.item(), spread.item())


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as a user of plain torch would read it."""

    model: Tensors  # a state dict, with tied weights under each name and with buffers
    optimizer: OptimizerState | None  # None if the engine offers no way to read it whole


class Engine(Declarations, StateReader, ABC):
    """One engine on one rank. Every rank calls each method, unless its docstring says otherwise.

    It inherits the other two parts of an engine, so that a small one is a single class.
    """

    @classmethod
    def has_checkpoints(cls) -> bool:
        return cls.save is not Engine.save and cls.load is not Engine.load

    @classmethod
    def config_fault(cls, case: Case, traits: ModelTraits) -> str | None:
        """What the library rejects in the case's config file. Called on the ranks."""
        return None

    @classmethod
    def lacked_options(cls, case: Case) -> Sequence[str]:
        """As `unsupported`, where probing takes the library's import. Called on the ranks."""
        return ()

    @classmethod
    def config_notes(cls, case: Case) -> Sequence[str]:
        """What the library passes over in a config file that it accepts. Called on the ranks."""
        return ()

    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        """What the installed releases lack for this case, and what to install. Probe for it.

        Unlike a refusal, this leaves the case in the matrix, where it is skipped.
        """
        return None

    @classmethod
    def prepare(cls, case: Case, backend: str) -> None:
        """Slow one-off work, such as compiling a kernel. Runs before the ranks' clock starts."""

    @classmethod
    def optimizer_plan(
        cls, case: Case, plan: OptimizerPlan, layout: ParameterLayout
    ) -> OptimizerPlan:
        """For an engine that builds the optimizer or the scheduler: what its docs say they do."""
        return plan

    def __init__(self, job: Job) -> None:
        """Subclasses call this first, then build the engine and set `recipe` and `reader`."""
        self.job = job
        self.options = self.options_of(job.case)
        self.placement = Placement(job.env.rank, job.env.world_size)
        # Overflows are planted through these. A driver that builds the model itself, replaces
        # modules or deals them out sets this anew.
        self.modules = job.modules
        self.reader: StateReader = self
        self.groups = Groups()
        self.scheduler: Any = None

    recipe: Recipe

    def use_layout(self, layout: layout_protocol.Layout) -> None:
        """Reads the engine as `layouts.layout_of` has recognised it."""
        self.reader = layout.reader
        self.groups = layout.groups

    def gradients(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Given]:
        """Where the plain optimizer steps the model's own parameters."""
        if type(optimizer) is not self.job.optimizer.optimizer_class:
            return {}
        spans = (
            Span(f"{path}.{name}".lstrip("."), Region.whole(tensor.shape), tensor)
            for path, module in self.modules.items()
            for name, tensor in module.named_parameters(recurse=False)
            if type(tensor) is nn.Parameter
        )
        return gradients_in(spans, optimizer)

    @abstractmethod
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        """Trains one step on the mean of `job.objective` over the micro-batches.

        Returns the unscaled gradient norm before clipping, if the engine reports one.
        """

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        """Computes `job.objective` of one or more of these, under `evaluating`, if it can."""
        return False

    def save(self, directory: Path) -> None:
        """Saves all that a user would, in the case's form, into a folder that exists."""
        raise NotImplementedError

    def load(self, directory: Path) -> None:
        """Resumes from `save`'s folder, by the engine's own means."""
        raise NotImplementedError

    def load_weights(self, directory: Path) -> None:
        """Loads only the model from `save`'s folder, as for fine-tuning."""
        raise NotImplementedError

    def load_plain(self, file: Path) -> None:
        """Loads a plain torch run's {"model": state dict, "optimizer": state dict}."""
        raise NotImplementedError

    def read_checkpoint(self, directory: Path) -> Checkpoint | None:
        """Reads `save`'s files, not the live state, if it can. Called on rank 0 alone."""
        return None

    def close(self) -> None:
        """Undoes what would reach the next engine in this process: hooks, globals, groups."""


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad():
        yield
    model.train()
