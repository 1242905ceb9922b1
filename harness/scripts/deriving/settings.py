"""Reads and changes a script's settings: flags, variables, and the entries of its config files.

A config is never changed in place. The line names the entries in a variable, and the baseline's
Python is given a copy with their new values.
"""

import ast
import enum
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.scripts.deriving.starts import Start
from harness.startup.helps import CONFIG, CONFIG_ENTRY, is_from_a_launcher


class Place(enum.Enum):
    ARGUMENTS = enum.auto()
    DEFAULT = enum.auto()  # of a flag that was not given
    VARIABLES = enum.auto()
    CONFIGS = enum.auto()


class Setting(NamedTuple):
    """`--name value`, `--name=value`, `--name`, Hydra's `name=value`, or a positional argument."""

    name: str  # as it is written, with its dashes; empty for a positional argument
    value: str | None
    words: tuple[str, ...] = ()  # if it is among the arguments
    position: int = 0  # of its first word
    place: Place = Place.ARGUMENTS

    @property
    def key(self) -> str:
        """Its last part, in lower case and with underscores."""
        return self.name.lstrip("-+").rpartition(".")[2].replace("-", "_").lower()

    @property
    def number(self) -> int | None:
        return int(self.value) if self.value and self.value.isdecimal() else None


# The new value of each setting. None takes a flag away.
Changes = Mapping[Setting, str | None]


def flags_in(arguments: Sequence[str]) -> list[Setting]:
    flags, position = [], 0
    while position < len(arguments):
        word, following = arguments[position], arguments[position + 1 : position + 2]
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[-+\w.]+", name):
            flag = Setting(name, value, (word,), position)
        elif not _is_a_flag(word):
            flag = Setting("", word, (word,), position)
        elif following and not _is_a_flag(following[0]):
            flag = Setting(word, following[0], (word, following[0]), position)
        else:
            flag = Setting(word, None, (word,), position)
        flags.append(flag)
        position += len(flag.words)
    return flags


def settings_of(start: Start) -> list[Setting]:
    settings = flags_in(start.arguments)
    for name, value in start.variables.items():
        if not name.startswith("SHARDCHECK_") and not is_from_a_launcher(name):
            settings.append(Setting(name, value, place=Place.VARIABLES))
    for text in start.configs:
        settings += (
            Setting(entry["name"], entry["value"], place=Place.CONFIGS)
            for entry in re.finditer(CONFIG_ENTRY, text)
        )
    return list(dict.fromkeys([*settings, *_defaults(start)]))


def _defaults(start: Start) -> Iterator[Setting]:
    """The flags with a number that the script's own file declares, and that were not given."""
    script = start.program[-1]
    if "-m" in start.program:
        script = f"{script.replace('.', '/')}.py"
    try:
        tree = ast.parse(Path(start.folder, script).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    given = {flag.name for flag in flags_in(start.arguments)}
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "add_argument":
            names = [str(name.value) for name in call.args if isinstance(name, ast.Constant)]
            values = [ast.unparse(word.value) for word in call.keywords if word.arg == "default"]
            if names and values and _is_a_flag(names[-1]) and given.isdisjoint(names):
                yield Setting(max(names, key=len), values[0], place=Place.DEFAULT)


def changed(start: Start, changes: Changes) -> Start:
    arguments: list[str] = []
    for flag in flags_in(start.arguments):
        if flag not in changes:
            arguments += flag.words
        elif (value := changes[flag]) is not None:
            arguments += _words_with(flag, value)
    entries = dict(entry.split("=") for entry in shlex.split(start.variables.get(CONFIG, "")))
    for setting, value in changes.items():
        if value is None:
            continue
        if setting.place is Place.DEFAULT:
            arguments += [setting.name, value]
        elif setting.place is Place.VARIABLES:
            start = start.with_variables({setting.name: value})
        elif setting.place is Place.CONFIGS:
            entries[setting.name] = value
    if entries:
        listed = " ".join(f"{name}={value}" for name, value in entries.items())
        start = start.with_variables({CONFIG: listed})
    return start.with_arguments(arguments)


def named(settings: Iterable[Setting], pattern: str) -> list[Setting]:
    return [setting for setting in settings if re.fullmatch(pattern, setting.key)]


def _is_a_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def _words_with(flag: Setting, value: str) -> list[str]:
    if not flag.name:
        return [value]
    return [flag.name, value] if len(flag.words) == 2 else [f"{flag.name}={value}"]
