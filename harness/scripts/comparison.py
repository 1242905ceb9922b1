"""What a user asks of `compare`, as plain data."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.case import UsageError, require_known
from harness.masking import masked
from harness.ranks.config import BACKENDS

STEPS = 10
MOST_STEPS = 1000
TIMEOUT = 1800.0
NO_BASELINE = "none"  # in the place of its line: only the checks that need none


@dataclass(frozen=True, kw_only=True)
class Comparison:
    command: str  # for a shell, as is the baseline
    baseline: str | None = None  # if there is none, one is derived from the command
    steps: int = STEPS
    backend: str = "auto"
    timeout: float = TIMEOUT  # of each run of a command
    keep: Path | None = None  # a folder for what the command writes
    layout: str | None = None  # file.py:function, which says how the script cuts its tensors
    nodes: int | None = None  # that each run `compare`; by default as the command or Slurm says
    name: str = ""  # for its result, if not its commands

    def __post_init__(self) -> None:
        require_known("backend", self.backend, BACKENDS)
        if not self.command.strip():
            raise UsageError("there is no command to judge: put it after --")
        if self.baseline is not None and not self.baseline.strip():
            raise UsageError("the baseline is empty: give a command or `none`, or leave it out")
        if type(self.steps) is not int or not 0 < self.steps <= MOST_STEPS:
            raise UsageError(f"--steps must be from 1 to {MOST_STEPS:,}, not {self.steps}")
        if not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout must be a positive number, not {self.timeout}")
        if self.layout is not None:
            file, _, function = self.layout.rpartition(":")
            if not (file and function.isidentifier()):
                raise UsageError(f"--layout takes file.py:function, not {self.layout}")
            if not os.path.isfile(file):
                raise UsageError(f"--layout: there is no file {file}")
        if self.nodes is not None and self.nodes < 1:
            raise UsageError(f"--nodes must be at least 1, not {self.nodes}")
        keep = self.keep
        if keep and os.path.lexists(keep) and (not keep.is_dir() or any(keep.iterdir())):
            raise UsageError(f"--keep needs a new or empty folder, which {keep} is not")

    def __repr__(self) -> str:
        return f"<Comparison {self.id}>"

    def masked(self, text: str) -> str:
        """The fields keep their secrets, in order to be run. What is shown goes through here."""
        return masked(text, self.command, self.baseline or "")

    @property
    def wants_a_baseline(self) -> bool:
        return self.baseline != NO_BASELINE

    @property
    def id(self) -> str:
        if self.name:
            return self.name
        text = self.command
        if not self.wants_a_baseline:
            text += " without a baseline"
        elif self.baseline:
            text += f" beside {self.baseline}"
        if self.steps != STEPS:
            text += f" for {self.steps} steps"
        return self.masked(text)

    @property
    def repeat(self) -> str:
        """The shell line that makes this comparison again."""
        flags = []
        if self.baseline:
            flags += ["--baseline", self.masked(self.baseline)]
        if self.layout:
            flags += ["--layout", self.layout]
        if self.steps != STEPS:
            flags += ["--steps", str(self.steps)]
        if self.backend != "auto":
            flags += ["--backend", self.backend]
        if self.timeout != TIMEOUT:
            flags += ["--timeout", f"{self.timeout:g}"]
        if self.nodes:
            flags += ["--nodes", str(self.nodes)]
        words = _words(self.masked(self.command))
        return shlex.join(["shardcheck", "compare", *flags, "--", *words])


def shell_line(command: str | Sequence[str]) -> str:
    """One word is a line for the shell. Several are a program and its arguments."""
    words = [command] if isinstance(command, str) else list(map(str, command))
    return words[0] if len(words) == 1 else shlex.join(words)


def _words(line: str) -> list[str]:
    """The inverse of `shell_line`."""
    try:
        words = shlex.split(line)
    except ValueError:
        return [line]
    return words if shell_line(words) == line else [line]
