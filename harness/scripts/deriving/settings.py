"""Reads and changes a script's settings: flags, variables, and the entries of its config files.

A config is never changed in place. The line names the entries in a variable, and the baseline's
Python is given a copy with their new values.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.scripts.deriving.starts import Start
from harness.startup.helps import CONFIG, CONFIG_ENTRY, config_in, is_from_a_launcher


class Setting(NamedTuple):
    """`--name value`, `--name=value`, `--name`, Hydra's `name=value`, or a positional argument."""

    name: str  # as it is written, with its dashes; empty for a positional argument
    value: str | None
    words: tuple[str, ...] = ()  # of the command line; a variable or a config's entry has none
    position: int = 0  # of its first word
    is_a_variable: bool = False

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
            settings.append(Setting(name, value, is_a_variable=True))
    for word in start.arguments:
        if file := config_in(word, start.folder):
            text = Path(file).read_text(errors="replace")
            for entry in re.finditer(CONFIG_ENTRY, text):
                settings.append(Setting(entry["name"], entry["value"]))
    return list(dict.fromkeys(settings))


def changed(start: Start, changes: Changes) -> Start:
    arguments: list[str] = []
    for flag in flags_in(start.arguments):
        if flag not in changes:
            arguments += flag.words
        elif (value := changes[flag]) is not None:
            arguments += _words_with(flag, value)
    entries = dict(entry.split("=") for entry in shlex.split(start.variables.get(CONFIG, "")))
    for setting, value in changes.items():
        if setting.is_a_variable and value is not None:
            start = start.with_variables({setting.name: value})
        elif not setting.words and value is not None:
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
