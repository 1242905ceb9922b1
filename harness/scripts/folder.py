"""The folder through which one run of a command and its supervisor talk. It needs no torch."""

from __future__ import annotations

import os
import pickle
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.emulated.race import Race
from harness.emulated.races import read_log

if TYPE_CHECKING:
    from harness.scripts.records import Part, Record


# A loss scale that starts at 2**32 halves about this often before a step fits.
MOST_SKIPPED = 40
# It has a process write its stack. Scripts have their own uses for SIGUSR1 and SIGUSR2.
STACK_SIGNAL = signal.SIGRTMIN + 7
ANOTHER_LAUNCH = "another_launch"  # told by one that begins during a dry run
KEPT = "kept"  # beside the runs' folders: what the command wrote, until the last run has ended

# By a parameter's name, and then by the number of a step.
Weights = Mapping[str, Mapping[int, Sequence["Part"]]]


class Forced(NamedTuple):
    """The command's weights, which a baseline is given."""

    blobs: Path
    weights: Weights  # that each step starts from
    jitter: Mapping[int, float] = {}  # by step: each weight is moved by up to this share of itself
    # If set, these follow each step instead: those that the command's optimizer left. What the
    # script then does to them before the next step is recorded.
    left: Weights | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the processes of a run are to do."""

    steps: int  # after which a launch is stopped, not counting those that a loss scaler skips
    most_attempts: int  # of all launches together, counting skipped steps
    # By the number of its first step, the steps of a launch that may go on, to reach the next.
    longer_launches: Mapping[int, int] = field(default_factory=dict)
    is_baseline: bool = False
    gradient_runs: int = 1  # how many runs will store gradients, for the estimate of the disk
    without_dropout: bool = False
    forced: Forced | None = None
    seeds: Sequence[Mapping[str, Any]] = ()  # that the command's ranks started from
    other_random_numbers: bool = False  # to find out what depends on them
    # By rank and by number, the indices that take the place of a data loader's own.
    draws: Mapping[int, Mapping[int, Any]] = field(default_factory=dict)


class StoppedLaunch(NamedTuple):
    first_step: int
    script: str  # its file's name, or its module's


class Progress(NamedTuple):
    attempts: int
    steps: int


class RunFolder:
    """Only its owner can read it. A file appears whole or not at all."""

    def __init__(self, path: Path) -> None:
        self.path, self.blobs, self.sandbox = path, path / "blobs", path / "sandbox"

    def create(self, plan: Plan) -> None:
        self.path.mkdir(mode=0o700)
        self.blobs.mkdir(mode=0o700)
        self._write("plan", plan)

    def plan(self) -> Plan:
        return self._read("plan")

    def add(self, record: Record, number: int) -> None:
        kind = "skipped" if record.is_skipped else "taken"
        self._write(f"step-{record.step}-{kind}-{record.rank}-{os.getpid()}-{number}", record)

    def records(self) -> Iterator[Record]:
        for words in sorted(self._named("step"), key=lambda words: int(words[-1])):
            yield self._read("-".join(words))

    def progress(self) -> Progress:
        steps = {(int(words[1]), words[2]) for words in self._named("step")}
        attempts = max((step for step, _ in steps), default=0)
        return Progress(attempts, sum(kind == "taken" for _, kind in steps))

    def finish(self, rank: int, ranks: int, launch: StoppedLaunch) -> None:
        self._write(f"finished-{rank}-{ranks}", launch)

    def stopped_launch(self) -> StoppedLaunch:
        return self._read("-".join(self._named("finished")[0]))

    def is_finished(self) -> bool:
        finished = self._named("finished")
        return bool(finished) and len(finished) >= max(int(words[2]) for words in finished)

    def ranks_by_process(self) -> dict[int, int]:
        return {int(words[4]): int(words[3]) for words in self._named("step")}

    def stack_file(self, process: int) -> Path:
        return self.path / f"stack-{process}"

    def processes(self) -> list[int]:
        """Those that have imported torch."""
        return [int(words[1]) for words in self._named("stack")]

    def note_feature(self, name: str) -> None:
        """Something that the script does, and that is not judged."""
        self._write(f"has-{name}", None)

    def features(self) -> set[str]:
        return {words[1] for words in self._named("has")}

    def race_log(self, step: int) -> Path:
        return self.path / f"races-{step}"

    def races(self) -> list[tuple[int, Race]]:
        """Each with the step that was under way."""
        steps = sorted(int(words[1]) for words in self._named("races"))
        return [(step, race) for step in steps for race in read_log(self.race_log(step))]

    def tell(self, kind: str, text: str) -> None:
        self._write(kind, text)

    def told(self, kind: str) -> str | None:
        return self._read(kind) if (self.path / kind).exists() else None

    def _named(self, kind: str) -> list[list[str]]:
        names = (name.split("-") for name in os.listdir(self.path))
        return [words for words in names if words[0] == kind]

    def _write(self, name: str, value: object) -> None:
        partial = self.path / f"partial-{os.getpid()}"
        with open(partial, "wb", opener=for_the_owner) as file:
            pickle.dump(value, file, protocol=4)
        partial.replace(self.path / name)

    def _read(self, name: str) -> Any:
        return pickle.loads((self.path / name).read_bytes())


def for_the_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
