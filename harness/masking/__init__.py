"""Keeps tokens and passwords out of what shardcheck stores and prints. Imports no torch.

A secret is replaced by a placeholder such as `%masked-HUB_TOKEN%`. It is named after the place
where the secret stood and not after its value, so a new token leaves a test's id as it was. It
needs no quoting, so a masked command is still a valid one, and `unmasked` fills it in again from
the environment variable of that name.

`places` finds secrets by where they stand, and `names` decides which names are those of secrets.
Each value that is found so, in the text, in a command or in the environment, is then also masked
wherever it stands bare.

The rules are our own because scanners of source code, such as detect-secrets, know neither flags
nor unquoted assignments, and take a commit's hash for a secret.
"""

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from harness.case import UsageError
from harness.masking.names import is_secret
from harness.masking.places import PLACEHOLDER, mask_by_place, placeholder

# Anything shorter occurs by chance, and so does a plain word or number of a few characters more.
SHORTEST_BARE = 6
_PLAIN = re.compile(r"[a-z]{,9}|[0-9]{,9}")


def masked(text: str, *commands: str) -> str:
    """Also masks the secrets of `commands`, of this process's arguments and of its environment."""
    text, secrets = mask_by_place(text)
    for command in (*commands, shlex.join(sys.argv)):
        secrets = {**_secrets_of_command(command), **secrets}
    for name, value in os.environ.items():
        secrets = {**_secrets_of_variable(name, value), **secrets}
    for value in sorted(secrets, key=len, reverse=True):  # one may contain another
        text = _mask_bare(text, value, placeholder(secrets[value]))
    return text


def unmasked(word: str) -> str:
    """One argument of a masked command, with each secret taken from the environment."""
    is_a_line = len(word.split()) > 1

    def value_of(match: re.Match[str]) -> str:
        value = os.environ.get(match[1])
        if not value:
            raise UsageError(
                f"{match[0]} stands for a secret: export {match[1]}, or put the secret in its place"
            )
        if is_a_line and shlex.quote(value) != value:
            raise UsageError(f"the value of {match[1]} needs quoting: put it in for {match[0]}")
        return value

    return PLACEHOLDER.sub(value_of, word)


def how_to_supply(command: str) -> list[str]:
    """A line for whoever repeats a masked command, or none if nothing in it is masked."""
    names = ", ".join(dict.fromkeys(PLACEHOLDER.findall(command)))
    if not names:
        return []
    if command.startswith("shardcheck "):
        return [f"its secrets are masked: export {names} first"]
    return [f"its secrets are masked: fill in {names} for pytest, or export them for bisect"]


class MaskedStream:
    """Stands in for `sys.stdout` or `sys.stderr`. Each write is masked by itself."""

    def __init__(self, stream: TextIO, command: str) -> None:
        self._stream, self._command = stream, command

    def write(self, text: str) -> int:
        self._stream.write(masked(text, self._command))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@functools.lru_cache(maxsize=64)
def _secrets_of_command(command: str) -> Mapping[str, str]:
    return mask_by_place(command)[1]


@functools.lru_cache(maxsize=4096)
def _secrets_of_variable(name: str, value: str) -> Mapping[str, str]:
    """One with a harmless name may still hold a secret, as PIP_INDEX_URL does."""
    return {value: name} if is_secret(name, value) else mask_by_place(value)[1]


def _is_distinctive(value: str) -> bool:
    return len(value) >= SHORTEST_BARE and not _PLAIN.fullmatch(value)


def _mask_bare(text: str, secret: str, mask: str) -> str:
    """Masks the whole secret, and what is left of it where a line was cut or shortened by dots."""
    start, end = secret[:SHORTEST_BARE], secret[-SHORTEST_BARE:]
    if not _is_distinctive(secret) or (start not in text and end not in text):
        return text

    def mask_if_part(match: re.Match[str]) -> str:
        is_part = secret.startswith(match[0]) or secret.endswith(match[0])
        return mask if is_part and _is_distinctive(match[0]) else match[0]

    # Placeholders are matched too, so that nothing inside one is masked again.
    whole = rf"{PLACEHOLDER.pattern}|{re.escape(secret)}"
    middle = rf"[^\n]{{,{len(secret)}}}?"
    without_its_end = rf"{re.escape(start)}{middle}(?=$|\.\.\.|…)"
    without_its_start = rf"(?:^|(?<=\| )|(?<=\.\.\.)|(?<=…))\S{{,{len(secret)}}}?{re.escape(end)}"
    for pattern in (whole, without_its_end, without_its_start):
        text = re.sub(pattern, mask_if_part, text, flags=re.MULTILINE)
    return text
