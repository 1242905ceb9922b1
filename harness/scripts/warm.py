"""Keeps a baseline's Python paused before its script, so that each run is only a fork.

A baseline runs two to seven times, and a small one spends nearly all its time on imports. So its
line is started once, in a sandbox that lasts for all runs. Its Python imports the libraries and
pauses (see `harness.scripts.paused`); under torchrun, each rank's does. After each run, all newer
processes are killed and the sandbox's files are put back as they were at the pause.

A fork can also take other arguments for the script, and the variables that only the script or our
helps read. So the lines that are tried for a derived baseline need only one start together.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from harness.events.log import for_the_owner
from harness.sandbox.control import Sandbox, discard
from harness.scripts.folder import RunFolder
from harness.scripts.paused import SPOILED
from harness.scripts.watching.refusing import REFUSAL
from harness.startup.helps import is_from_a_launcher, program_ends_at
from harness.startup.imports import WARM

# A word for the shell that runs no command, and redirects nothing.
_WORD = r"""(?:[^\s;&|<>()`'"\\]|\\.|'[^']*'|"(?:[^"`\\$]|\\.|\$(?!\())*")+"""
_ONE_PROGRAM = re.compile(
    rf"(?:export \w+={_WORD}\n)*(?:cd {_WORD} +&& +)?"
    rf"(?:\w+=(?:{_WORD})? +)*(?P<folder>[\w./~+@-]*/)?"
    rf"(?:python[\d.]*(?: +-[uBO])*(?= +(?:-m |[^-\s]))|torchrun|accelerate|deepspeed)"
    rf"(?: +{_WORD})+"
)
# With these, torchrun's ranks are not Pythons that it has started itself.
_UNUSUAL_RANKS = re.compile(r"--(no[-_]python|run[-_]path)")


def can_pause(line: str) -> bool:
    """Only if the line does nothing but start one Python is a fork of it the whole line."""
    match = _ONE_PROGRAM.fullmatch(line.strip())
    if not match or _UNUSUAL_RANKS.search(line):
        return False
    # Such a Python would miss our `sitecustomize`. One that is found on the PATH does not.
    return not (match["folder"] and "PYTHONPATH=" in line)


def holds_a_port(line: str) -> bool:
    """torchrun does while its ranks are paused, and another run may want the same one."""
    return bool(re.search(r"torchrun\b|torch\.distributed\.run\b", line))


class _Parts(NamedTuple):
    fixed: list[str]  # the words that a fork cannot change
    variables: dict[str, str]
    arguments: list[str]


def _parts_of(line: str) -> _Parts | None:
    """None unless it starts a Python script, with no word that the shell would expand."""
    unquoted = re.sub(r"'[^']*'", "", line.replace('"$PYTHONPATH"', ""))
    if not can_pause(line) or holds_a_port(line) or re.search(r"[$*?~{[#\n]", unquoted):
        return None
    words = shlex.split(line)
    fixed, words = (words[:3], words[3:]) if words[0] == "cd" else ([], words)
    variables = {}
    while re.match(r"\w+=", words[0]):
        name, _, value = words.pop(0).partition("=")
        if name.startswith("SHARDCHECK_") or is_from_a_launcher(name):
            variables[name] = value
        else:
            fixed.append(f"{name}={value}")
    end = program_ends_at(words)
    if end is None or not os.path.basename(words[0]).startswith("python"):
        return None
    return _Parts(fixed + words[:end], variables, words[end:])


class WarmBaseline:
    def __init__(self, line: str, folder: RunFolder, variables: Mapping[str, str]) -> None:
        self.line, self._folder, self._variables = line, folder, variables
        self.output = folder.path / "output"
        with open(self.output, "ab", opener=for_the_owner) as file:
            self.sandbox = Sandbox(
                line,
                folder=folder.sandbox,
                shared=folder.path.parent,
                variables={**variables, WARM: str(folder.path)},
                output=file,
            )
        self._runs = 0
        self._request: str | None = None  # that has yet to be sent
        self._is_marked = False

    def serves(self, line: str) -> bool:
        """Whether a fork can run this line. It cannot take back what a variable has done."""
        ours, theirs = _parts_of(self.line), _parts_of(line)
        if ours is None or theirs is None:
            return line == self.line
        return ours.fixed == theirs.fixed and ours.variables.keys() <= theirs.variables.keys()

    def begin_run(self, variables: Mapping[str, str], line: str = "") -> None:
        """The fork is made as soon as `poll` finds that the imports are done."""
        changed, arguments = dict(variables.items() - self._variables.items()), None
        if line != self.line and (parts := _parts_of(line)):
            changed, arguments = changed | parts.variables, parts.arguments
        self._request = json.dumps([changed, arguments]) + "\n"
        self._runs += 1

    @property
    def has_failed(self) -> bool:
        """Whether what went wrong may be due to the forking, or has ended it."""
        has_given_up = (self._folder.path / SPOILED).exists() or self._folder.told(REFUSAL)
        return bool(has_given_up) or self.sandbox.process.poll() is not None

    def poll(self) -> int | None:
        """The run's exit status, once it has one."""
        if self.has_failed:
            return 1
        pipes = list(self._folder.path.glob("paused-*"))
        if not pipes or len(pipes) < int(pipes[0].name.rpartition("-")[2]):
            return None
        if self._request:
            if not self._is_marked:
                self.sandbox.mark()
                self._is_marked = True
            os.truncate(self.output, 0)
            for pipe in pipes:
                with open(os.open(pipe, os.O_RDWR), "w") as file:
                    file.write(self._request)
            self._request = None
        files = self._folder.path.glob(f"status-*-{self._runs}")
        statuses = [int(file.read_text()) for file in files]
        if any(statuses) or len(statuses) == len(pipes):
            return max(statuses)
        return None

    def end_run(self) -> None:
        if self._is_marked:
            self.sandbox.rewind()

    def close(self) -> None:
        self.sandbox.end()
        discard(self.sandbox.folder)
