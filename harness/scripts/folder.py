"""The folder through which one run of a command and its supervisor talk. It needs no torch.

    plan        what the ranks are to do, from the supervisor
    log/        the ranks' events
    tensors/    the tensors that those refer to
    node-*/     for each other machine, the files below, which this folder has for the leader's
    races-N     on emulated GPUs, the races of step N
    stack-PID   where a process writes its stack when it is asked
    sandbox/    the files that the command has written

Any other file is a short message in plain text, such as the reason for a refusal.
"""

import os
import secrets
import signal
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from harness.emulated.race import Race
from harness.emulated.races import read_log
from harness.events import log
from harness.events.log import for_the_owner

# A loss scale that starts at 2**32 halves about this often before a step fits.
MOST_SKIPPED = 40
# It has a process write its stack. Scripts have their own uses for SIGUSR1 and SIGUSR2.
STACK_SIGNAL = signal.SIGRTMIN + 7
ANOTHER_LAUNCH = "another_launch"  # told by one that begins during a dry run
KEPT = "kept"  # beside the runs' folders: what the command wrote, until the last run has ended


class Forced(Struct, frozen=True, kw_only=True):
    """How a baseline is given the command's weights."""

    table: str  # the file that lists them, in the command's folder
    jitter: float = 0.0  # each weight is moved by up to this share of itself
    first_jittered_step: int = 1
    repeats_step: int | None = None  # each step is given this one's weights
    # If set, the baseline is given the weights that the command's optimizer left, and not those
    # that its next step began with. What the script makes of them in between is recorded.
    shows_changes_between_steps: bool = False


class Plan(Struct, frozen=True, kw_only=True):
    """What the processes of a run are to do."""

    steps: int  # after which a launch is stopped, not counting those that a loss scaler skips
    most_attempts: int  # of all launches together, counting skipped steps
    # By the number of its first step, the steps of a launch that may go on, to reach the next.
    longer_launches: dict[int, int] = {}
    is_baseline: bool = False
    gradient_runs: int = 1  # how many runs will store gradients, for the estimate of the disk
    keeps_gradients: bool = False  # and not only their sketches, so that they can be cut anew
    keeps_weights: bool = False  # a baseline stores its own, so that its steps' effect is known
    without_dropout: bool = False
    forced: Forced | None = None
    seeds: list[dict[str, Any]] = []  # that the command's ranks started from
    vocabularies: tuple[int, ...] = ()  # that the command's Megatron models were built with
    other_random_numbers: bool = False  # to find out what depends on them
    # By rank and by the number of a batch, the indices that take the place of a DataLoader's own.
    indices: dict[int, dict[int, list[int]]] = {}
    keeps_samples: bool = False  # their values and the noise's, for a baseline
    given_samples: str = ""  # the file that lists those that a baseline is given


class Progress(NamedTuple):
    attempts: int
    steps: int  # those of them that no loss scaler skipped


class RunFolder:
    """Only its owner can read it."""

    def __init__(self, path: Path, node: str = "") -> None:
        """`node` is this machine's name in a run on several, and empty on the one that leads."""
        self.path, self.node = path, node
        self.log, self.tensors = path / "log", path / "tensors"
        self.local = path / node  # for what goes by a process's id, or has several writers
        self.sandbox = self.local / "sandbox"
        self._reader = log.LogReader(self.log)
        self._attempts = 0
        self._steps_taken: set[int] = set()
        self._stopped: dict[int, log.Stopped] = {}
        self._ranks: set[int] = set()
        self._ranks_by_process: dict[int, int] = {}

    def create(self, plan: Plan) -> None:
        for folder in (self.path, self.log, self.tensors):
            folder.mkdir(mode=0o700)
        self.write("plan", log.encode(plan))

    def plan(self) -> Plan:
        return log.decode((self.path / "plan").read_bytes(), Plan)

    def _catch_up(self) -> None:
        for writer, event, encoded in self._reader.read_new():
            if event.kind == "OptimizerStepped":
                self._attempts = max(self._attempts, event.step)
                if not event.is_skipped:
                    self._steps_taken.add(event.step)
                self._ranks.add(event.rank)
                if writer.node == self.node:
                    self._ranks_by_process[writer.pid] = event.rank
            elif event.kind == "Stopped":
                self._stopped[event.rank] = log.decode(encoded, log.Stopped)

    def progress(self) -> Progress:
        self._catch_up()
        return Progress(attempts=self._attempts, steps=len(self._steps_taken))

    def is_finished(self) -> bool:
        """Whether all ranks have taken their steps, and wait to be ended."""
        self._catch_up()
        world_sizes = [event.world_size for event in self._stopped.values()]
        return bool(world_sizes) and len(world_sizes) >= max(world_sizes)

    def unseen_ranks(self) -> list[int]:
        """Those of a stopped launch that have logged no step at all."""
        self._catch_up()
        world_size = max((event.world_size for event in self._stopped.values()), default=0)
        return sorted(set(range(world_size)) - self._ranks)

    def stopped_launch(self) -> log.Stopped:
        self._catch_up()
        return self._stopped[min(self._stopped)]

    def ranks_by_process(self) -> dict[int, int]:
        """Of those on this machine that have taken a step."""
        self._catch_up()
        return self._ranks_by_process

    def stack_file(self, process: int) -> Path:
        return self.local / f"stack-{process}"

    def processes(self) -> list[int]:
        """Those that have imported torch."""
        return sorted(map(_number_in, self.local.glob("stack-*")))

    def race_log(self, step: int) -> Path:
        return self.local / f"races-{step}"

    def races(self) -> list[tuple[int, Race]]:
        """Each with the step that was under way."""
        logs = sorted([*self.path.glob("races-*"), *self.path.glob("*/races-*")], key=_number_in)
        return [(_number_in(path), race) for path in logs for race in read_log(path)]

    def tell(self, kind: str, text: str) -> None:
        self.write(kind, os.fsencode(text))

    def told(self, kind: str) -> str | None:
        path = self.path / kind
        return os.fsdecode(path.read_bytes()) if path.exists() else None

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)


def write_whole(path: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f"partial-{secrets.token_hex(8)}")  # ids repeat on other machines
    with open(partial, "wb", opener=for_the_owner) as file:
        file.write(content)
    partial.replace(path)


def _number_in(path: Path) -> int:
    return int(path.name.partition("-")[2])
