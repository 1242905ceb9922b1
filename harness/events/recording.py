"""One whole run of a command, put together from its ranks' events."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from harness.events import log
from harness.events.own_optimizers import with_averaging, with_later_gathers, with_unseen_gradients
from harness.events.records import HandedOver, Noticed, OptimizerStepped, Process, StepBegan
from harness.events.stepped_copies import with_copies_placed
from harness.events.steps import State, Step
from harness.events.tensors import TensorStore
from harness.judge.verdict import CannotJudge

_KINDS = {kind.__name__: kind for kind in (StepBegan, OptimizerStepped, Noticed)}


def read_events(folder: Path) -> Iterator[log.Event]:
    """Those that tell of the training. Others, such as `Stopped`, are for the supervisor."""
    for entry in log.LogReader(folder).read_new():
        if kind := _KINDS.get(entry.summary.kind):
            yield log.decode(entry.encoded, kind)


class Recording:
    """It holds the events, and leaves the tensors in their store."""

    def __init__(
        self, events: Iterable[log.Event], store: TensorStore, is_baseline: bool = False
    ) -> None:
        self.store, self._is_baseline = store, is_baseline
        self.who = who = "the baseline" if is_baseline else "the command"
        self.noticed: list[Noticed] = []
        self.doubt = ""  # why its later steps are missing
        began: defaultdict[int, dict[int, StepBegan]] = defaultdict(dict)
        stepped: defaultdict[int, list[OptimizerStepped]] = defaultdict(list)
        for event in events:
            if isinstance(event, StepBegan):
                if event.rank in began[event.step]:
                    raise CannotJudge(
                        f"{who} trains in several processes that are all rank {event.rank}"
                    )
                began[event.step][event.rank] = event
            elif isinstance(event, OptimizerStepped):
                stepped[event.step].append(event)
            elif isinstance(event, Noticed):
                self.noticed.append(event)
        steps = with_copies_placed(self._complete_steps(began, stepped))
        if not is_baseline:
            steps = with_later_gathers(steps)
        steps = with_averaging(with_unseen_gradients(steps))
        self.steps = steps if is_baseline else _without_abandoned(steps)
        self.abandoned = len(steps) - len(self.steps)

    def _complete_steps(
        self,
        began: Mapping[int, Mapping[int, StepBegan]],
        stepped: Mapping[int, Sequence[OptimizerStepped]],
    ) -> list[Step]:
        steps: list[Step] = []
        for number in sorted(began):
            step = Step(
                number=len(steps) + 1,
                began=dict(sorted(began[number].items())),
                stepped=sorted(stepped[number], key=lambda event: event.rank),
                store=self.store,
            )
            absent = set(range(step.process.world_size)) - {event.rank for event in step.stepped}
            if absent:
                self.doubt = (
                    f"in {self.who}, rank {min(absent)} took no step {step.number} on this machine"
                )
                break
            if steps and step.process.vocabularies[:1] != steps[0].process.vocabularies[:1]:
                self.doubt = (
                    f"{self.who} resumes with its vocabulary padded otherwise, which changes "
                    "Megatron's softmax: pad it alike, as with --make-vocab-size-divisible-by"
                )
                break
            steps.append(step)
        if not steps:
            raise CannotJudge(self.doubt)
        return steps

    def rewritten(
        self, events: Iterable[log.Event], placed: frozenset[str] = frozenset()
    ) -> "Recording":
        """The same run, with other events for its steps."""
        run = Recording([*events, *self.noticed], self.store, self._is_baseline)
        run.steps = [dataclasses.replace(step, placed=placed) for step in run.steps]
        run.doubt, run.abandoned = self.doubt, self.abandoned
        return run

    def events(self) -> Iterator[Step | State | Noticed]:
        for step in self.steps:
            yield step
            yield State(step.moment, weights=step.after)
        yield from self.noticed

    @functools.cached_property
    def taken(self) -> list[Step]:
        """The steps that no loss scaler skipped."""
        return [step for step in self.steps if not step.is_skipped]

    @functools.cached_property
    def trained(self) -> frozenset[str]:
        """The parameters that some optimizer holds."""
        return frozenset(name for step in self.steps for name in step.before)

    @property
    def processes(self) -> list[Process]:
        return [began.process for step in self.steps for began in step.began.values()]

    @property
    def eps(self) -> float:
        return max(step.eps for step in self.steps)

    @functools.cached_property
    def handed_over(self) -> HandedOver:
        """Over all ranks and steps, as a batch may be fetched in the step before its own."""
        reports = [
            b.handed_over for step in self.steps for b in step.began.values() if b.handed_over
        ]
        return HandedOver(
            kinds=frozenset().union(*(report.kinds for report in reports)),
            missed=next((report.missed for report in reports if report.missed), ""),
            is_guessed=any(report.is_guessed for report in reports),
        )

    def successive(self) -> Iterator[tuple[Step, Step, str]]:
        """Each parameter's name, with two steps that follow each other for its optimizer."""
        latest: dict[str, Step] = {}
        for step in self.steps:
            yield from ((latest[name], step, name) for name in step.before if name in latest)
            latest |= dict.fromkeys(step.after, step)
            for name in filter(step.is_unfinished, step.groups):
                del latest[name]


def _without_abandoned(steps: list[Step]) -> list[Step]:
    """A launch may resume from an earlier step's checkpoint, and take the later ones again."""
    kept: list[Step] = []
    for step in steps:
        if step.resumes:
            redone = (index for index in range(1, len(kept)) if _redoes(step, kept[index]))
            del kept[next(redone, len(kept)) :]
        kept.append(dataclasses.replace(step, number=len(kept) + 1))
    return kept


def _redoes(step: Step, earlier: Step) -> bool:
    """The samples may be split otherwise, over another number of ranks."""
    match = step.match(earlier)
    if (match.is_seen and not match.is_same) or set(step.before) != set(earlier.before):
        return False
    return all(step.before.equals(earlier.before, name) for name in step.before)
