"""What an adapter gives. An adapter drives the real library as its users would.

An adapter's module must import without its library, because the matrix is built from the class
alone: import the library inside methods, and name it in `preload`.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from harness.case import Case, Options, OptionValue, UsageError
from harness.engines.recipe import CheckpointOffer, Placement, Recipe
from harness.ranks import DistEnv
from harness.workload.objective import Batch, Objective
from harness.workload.optimizer import OptimizerPlan
from harness.workload.traits import ModelTraits

# Whole tensors by the plain model's names. The harness copies them, so live ones will do.
Tensors = dict[str, Tensor]
# For each parameter, torch's keys: step, exp_avg and exp_avg_sq, or momentum_buffer.
OptimizerState = dict[str, dict[str, Tensor | int | float]]
# For each parameter, the places of the first and the last element of a rank's shard.
ShardEnds = dict[str, tuple[int, int]]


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
    model: nn.Module  # in fp32 on the rank's device, alike on every rank, the engine's to change
    traits: ModelTraits
    objective: Objective
    optimizer: OptimizerPlan
    loss_scaling: LossScaling
    reshards: bool = False  # it will load what another number of ranks saved


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as a user of plain torch would read it."""

    model: Tensors  # a state dict, with tied weights under each name and with buffers
    optimizer: OptimizerState | None  # None if the engine offers no way to read it whole


class Engine(ABC):
    """One engine on one rank. Every rank calls each method, unless its docstring says otherwise.

    Methods that read state must not change it: a read that refreshes a stale copy hides a bug.
    """

    name: ClassVar[str]
    library: ClassVar[str] = "torch"  # the package that must be installed
    install_command: ClassVar[str] = "pip install torch"
    preload: ClassVar[tuple[str, ...]] = ()  # slow imports, done once for all ranks
    # The engine's options and their values, the default first.
    axes: ClassVar[Mapping[str, tuple[OptionValue, ...]]] = {}
    # The axes that pick a ZeRO stage or a sharding mode. The matrix covers each mode apart.
    mode_axes: ClassVar[tuple[str, ...]] = ()
    # Options that change what is sharded, within a mode. Each set gets a mode's smoke cases.
    smoke_variants: ClassVar[tuple[Options, ...]] = ()
    # Cases of known bugs, past or present, that the full tier holds whatever its arrays cover.
    pinned: ClassVar[tuple[Case, ...]] = ()
    # Few engines can recompute reentrantly where a parameter is not used exactly once a pass.
    # True leaves such cases to `refusal`.
    tries_any_reentrance: ClassVar[bool] = False

    @classmethod
    def options_of(cls, case: Case) -> Options:
        defaults = _defaults_of(cls, case.unmended)
        if case.engine_config:
            return {**defaults, **case.engine_config.options, **case.options}
        return {**defaults, **case.options}

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        """What the adapter does for the engine in this case, and a user would have to find out.

        An `unmended` case gets none but what it asks for with an option named `mend_...`.
        """
        return ()

    @classmethod
    def read_config(
        cls, path: str, flags: Mapping[str, Any], options: Options, elements: int
    ) -> dict[str, Any]:
        """The settings of a case, from the user's config file, other settings and options.

        `elements` is the size of the model. Raises `UsageError` where they contradict each other.
        """
        raise UsageError(f"{cls.name} has no config file; give its options with --set")

    @classmethod
    def fitted(cls, case: Case, traits: ModelTraits) -> Case:
        """For `--mend`: the options left open, set to what the model cannot run without."""
        return case

    @classmethod
    def config_fault(cls, case: Case, traits: ModelTraits) -> str | None:
        """What the library rejects in the case's config file. Called on the ranks."""
        return None

    @classmethod
    def config_notes(cls, case: Case) -> Sequence[str]:
        """What the library passes over in a config file that it accepts. Called on the ranks."""
        return ()

    @classmethod
    def libraries(cls, case: Case) -> tuple[str, ...]:
        """The packages that this case needs, for an engine whose options bring in others."""
        return (cls.library,)

    @classmethod
    def preload_for(cls, case: Case) -> tuple[str, ...]:
        return cls.preload

    @classmethod
    def pool_for(cls, case: Case) -> str:
        """Cases share warm ranks only within one pool."""
        return case.engine

    @classmethod
    def keeps_masters(cls, case: Case) -> bool:
        """False if the optimizer steps the working weights, which need a larger rate and eps."""
        return bool(cls.options_of(case).get("master_weights", True))

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        """Why the engine refuses this case by design, if it does. A bug is no refusal."""
        return None

    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        """What the installed releases lack for this case, and what to install. Probe for it.

        Unlike a refusal, this leaves the case in the matrix, where it is skipped.
        """
        return None

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        """True where the library refuses a CPU, and has no stand-ins. Emulated GPUs will do."""
        return False

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return CheckpointOffer()

    @classmethod  # noqa: B027 - most engines need nothing
    def prepare(cls, case: Case, backend: str) -> None:
        """Slow one-off work, such as compiling a kernel. Runs before the ranks' clock starts."""

    def __init__(self, job: Job) -> None:
        """Subclasses call this first, then build the engine and set `recipe`."""
        self.job = job
        self.options = self.options_of(job.case)
        self.placement = Placement(job.env.rank, job.env.world_size)
        # By plain name, the modules that run on this rank. Overflows are planted through them,
        # and buffers read. An engine that replaces modules or deals them out sets this anew.
        self.modules: dict[str, nn.Module] = dict(job.model.named_modules())
        self.scheduler: Any = None

    recipe: Recipe

    @abstractmethod
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        """Trains one step on the mean of `job.objective` over the micro-batches.

        Returns the unscaled gradient norm before clipping, if the engine reports one.
        """

    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        """Computes `job.objective` of one or more of these, under `evaluating`, if it can."""
        return False

    @abstractmethod
    def masters(self) -> Tensors:
        """Every parameter as the optimizer holds it, frozen ones too, each in its own dtype."""

    @abstractmethod
    def optimizer_state(self) -> OptimizerState:
        """The state of every parameter that has any yet, in its own dtype."""

    @abstractmethod
    def working_weights(self) -> Tensors:
        """The parameters that this rank's next forward pass will read."""

    def buffers(self) -> Tensors:
        """This rank's live buffers."""
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self.modules.items()
            for name, buffer in module.named_buffers(recurse=False)
        }

    def padding(self, name: str) -> int:
        """How many elements, at the end of what this rank's module holds, the engine added."""
        return 0

    def shard_ends(self) -> ShardEnds:
        """Of what this rank steps, in the flattened tensors that its modules compute with.

        Overflows are planted there. An end may lie in padding, past the tensor's own.
        """
        return {}

    def loss_scale(self) -> float:
        """What the next step's loss will be multiplied by."""
        return 1.0

    @abstractmethod
    def save(self, directory: Path) -> None:
        """Saves all that a user would, in the case's form, into a folder that exists."""

    @abstractmethod
    def load(self, directory: Path) -> None:
        """Resumes from `save`'s folder, by the engine's own means."""

    def load_weights(self, directory: Path) -> None:
        """Loads only the model from `save`'s folder, as for fine-tuning."""
        raise NotImplementedError

    def load_plain(self, file: Path) -> None:
        """Loads a plain torch run's {"model": state dict, "optimizer": state dict}."""
        raise NotImplementedError

    @abstractmethod
    def read_checkpoint(self, directory: Path) -> Checkpoint:
        """Reads `save`'s files, not the live state. Called on rank 0 alone."""

    def set_aside(self) -> dict[str, Any]:
        """This rank's copies of the parts that `put_back` can restore, by part.

        The parts are "masters", "moments", "step", "loss scale" and "scheduler".
        """
        return {}

    def put_back(self, part: str, kept: Any) -> None:
        """Restores by hand a part that a checkpoint lost, so that one gap hides no other."""
        raise KeyError(part)

    def close(self) -> None:  # noqa: B027 - most engines leave nothing behind
        """Undoes what would reach the next engine in this process: hooks, globals, groups."""


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad():
        yield
    model.train()


@functools.cache
def _defaults_of(engine: type[Engine], unmended: bool) -> Options:
    mends = [name for name in engine.axes if name.startswith("mend_")] if unmended else []
    return {name: values[0] for name, values in engine.axes.items()} | dict.fromkeys(mends, False)


def refusal_of(engine: type[Engine], case: Case, traits: ModelTraits) -> str | None:
    """Why the case cannot run, whether because of the model or of the engine."""
    if case.recompute and not traits.can_recompute:
        return "the model's builder takes no `checkpoint` argument, or fails with it"
    if case.recompute and traits.reentrant and (traits.unused or traits.reused):
        if traits.recomputing_shows:
            return "the DDP baseline cannot recompute this model reentrantly"
        if not engine.tries_any_reentrance:
            return "it recomputes reentrantly only where every parameter is used exactly once"
    reason = engine.refusal(case, traits)
    return _route_refusal(engine, case, traits) if case.has_route and not reason else reason


def _route_refusal(engine: type[Engine], case: Case, traits: ModelTraits) -> str | None:
    offer = engine.checkpoint_offer(case, traits)
    forms = ("own", *offer.forms)
    if case.checkpoint_form not in forms:
        return f"its checkpoint forms for this case are: {', '.join(forms)}"
    if case.resume == "after_skip" and not offer.after_skip:
        return "it skips no step in this precision"
    if case.resume == "torch" and not offer.from_torch:
        return "it does not load plain torch's optimizer state"
    if case.resume == "weights" and not offer.weights_alone:
        return "it has no way of its own to load the weights alone"
    if case.resume_world_size and not offer.other_world_size:
        return "it does not load into another world size"
    transferred = case.transferred
    return None if transferred is None else engine.refusal(transferred, traits)
