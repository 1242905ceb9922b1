"""What a checker is, what it can ask for, and what it gives back."""

import contextlib
import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from harness.causes import Cause
from harness.events.recording import Recording
from harness.judge.trace import Figure, Moment


class Compared(NamedTuple):
    """One comparison, whether it passed or not. If it failed, it becomes a finding."""

    moment: Moment
    figure: Figure
    ranks: Collection[int] = ()  # to blame if it failed


class Doubt(NamedTuple):
    """Why the run cannot be said to agree. Without a finding, the status is 125."""

    text: str


class Note(NamedTuple):
    text: str


class NotJudged(NamedTuple):
    """Something that an agreement does not cover."""

    what: str
    why: str = ""
    step: int | None = None


class Required(NamedTuple):
    """Tensors that must have been compared, in this quantity, before the run can agree."""

    quantity: str
    names: Collection[str]


class Located(NamedTuple):
    """Where a step's wrong gradient begins. It is shown if that gradient is the first finding.

    The finding may be that replicas have different gradients, and then gets `cause` as well. Of
    several for one step, the last one counts.
    """

    step: int
    first_module: tuple[str, str]  # its name, and what is wrong with it
    cause: Cause | None = None


Result = Compared | Located | Doubt | Note | NotJudged | Required


class Need(enum.Enum):
    """What a checker may need besides its events. A driver that lacks it leaves the checker out."""

    RECORDING = enum.auto()  # `context.run`: all steps at once, to look ahead or far back
    BASELINE = enum.auto()  # `context.baseline`
    SCRIPTS_CODE = enum.auto()  # `context.enter_sandbox()`; it then runs after all the others


@dataclass(frozen=True, kw_only=True)
class Rerun:
    """How a further run of the baseline differs from its first."""

    purpose: str  # for the progress line, as in "the baseline for its noise"
    steps: int | None = None  # if it is to take only so many
    jitter: float = 0.0  # each of the command's weights is moved by up to this share of itself
    first_jittered_step: int = 1
    # After each step it is given the weights that the command's optimizer left. What its script
    # makes of them by the next step is in `Step.changed`.
    shows_changes_between_steps: bool = False
    keeps_its_weights: bool = False  # it is not given the command's
    other_random_numbers: bool = False
    # It is given only the samples and the noise of this data-parallel rank of the command, and only
    # those of this micro-batch. `CannotJudge` is raised if that cannot be done.
    samples_of: int | None = None
    micro_batch: int | None = None
    repeats_step: int | None = None  # in each step it is given this one's weights and samples
    repeats_tensors: bool = False  # and those as inputs and targets, whatever it got before
    is_fresh: bool = False  # it starts a new Python, even if the others were forks of one


class Baseline(Protocol):
    """The simpler command. Before each step it is given the weights that the command had."""

    @property
    def run(self) -> Recording: ...

    @property
    def unordered_run(self) -> Recording | None:
        """If `run` was given the command's samples or their order: its run on its own."""

    @property
    def was_forked(self) -> bool:
        """Its runs then share a hash seed, so they repeat each other where new ones may not."""

    def rerun(self, how: Rerun) -> contextlib.AbstractContextManager[Recording]:
        """Runs it again. The tensors of that run are deleted at the end of the block."""


class Context:
    """What a driver offers to its checkers."""

    def __init__(
        self,
        run: Recording | None = None,
        baseline: Baseline | None = None,
        *,
        steps_asked_for: int = 0,
        is_emulated: bool = False,
        enter_sandbox: Callable[[], None] = lambda: None,
    ) -> None:
        self._run, self._baseline = run, baseline
        self.steps_asked_for, self.is_emulated = steps_asked_for, is_emulated
        # To be called before any code of the script's is run. The baseline cannot run after that.
        self.enter_sandbox = enter_sandbox

    def offers(self, need: Need) -> bool:
        return (self._baseline if need is Need.BASELINE else self._run) is not None

    @property
    def run(self) -> Recording:
        assert self._run is not None, "a checker that uses this must list Need.RECORDING"
        return self._run

    @property
    def baseline(self) -> Baseline:
        assert self._baseline is not None, "a checker that uses this must list Need.BASELINE"
        return self._baseline


class Checker:
    """Judges one thing. It changes no event, and what it holds does not grow with the steps.

    It knows nothing of the other checkers. If it raises, the run cannot agree, and they go on.
    """

    subject: ClassVar[str]  # as in "not judged: the hyperparameters"
    events: ClassVar[tuple[type, ...]]  # the kinds that it is fed
    needs: ClassVar[tuple[Need, ...]] = ()

    def __init__(self, context: Context) -> None:
        self.context = context

    def feed(self, event: Any) -> Iterable[Result]:
        return ()

    def finish(self) -> Iterable[Result]:
        """Called once, after the last event."""
        return ()
