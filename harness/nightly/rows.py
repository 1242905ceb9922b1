"""The rows file: each row is an environment, and the tests that it runs."""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.case import UsageError, require_known

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_KEYS = ("name", "install", "python", "pytest")


@dataclass(frozen=True)
class Row:
    name: str
    install: tuple[tuple[str, ...], ...]  # the arguments of each `pip install`, in order
    python: str
    pytest: tuple[str, ...]


def read_rows(file: Path) -> list[Row]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise UsageError(f"{file} cannot be read: it is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None
    if table.get("format") != FORMAT:
        raise UsageError(f"{file} must say format = {FORMAT}")
    entries = table.get("row")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{file} has no [[row]]")
    rows = []
    for number, entry in enumerate(entries, 1):
        try:
            rows.append(_row(entry))
            if rows[-1].name in (row.name for row in rows[:-1]):
                raise UsageError(f"an earlier row is called {rows[-1].name} too")
        except ValueError as error:
            raise UsageError(f"{file}, row {number}: {error}") from None
    return rows


def _row(entry: dict[str, Any]) -> Row:
    for key in entry:
        require_known("key", key, _KEYS)
    name, install = entry.get("name"), entry.get("install")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError("it needs a name, of letters, digits, dots and dashes")
    python, pytest = entry.get("python", sys.executable), entry.get("pytest", "")
    if not isinstance(install, list) or not all(
        isinstance(s, str) for s in (*install, python, pytest)
    ):
        raise UsageError("install must be a list of strings, and python and pytest each a string")
    return Row(
        name, tuple(tuple(shlex.split(s)) for s in install), python, tuple(shlex.split(pytest))
    )
