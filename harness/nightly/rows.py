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

FORMAT = 2
_LISTS, _STRINGS = ("install", "tests", "models"), ("python", "pytest")


@dataclass(frozen=True)
class Row:
    name: str
    python: str
    # The arguments of each `pip install`, in order. None: `python`'s environment serves as it is.
    install: tuple[tuple[str, ...], ...] | None
    # The arguments of each pytest run that it has: the user's own tests, and our suites.
    tests: tuple[str, ...] | None
    suites: tuple[str, ...] | None


def read_rows(file: Path) -> list[Row]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise UsageError(f"{file} cannot be read: it is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None
    if table.get("format") not in range(1, FORMAT + 1):
        raise UsageError(f"{file} must say format = {FORMAT}")
    if table["format"] > 1 and (stray := sorted(table.keys() - {"format", "row"})):
        raise UsageError(f"{file}: {stray[0]} stands outside any [[row]]")
    entries = table.get("row")
    if not entries or not isinstance(entries, list) or not all(type(e) is dict for e in entries):
        raise UsageError(f"{file} has no [[row]]")
    rows = []
    for number, entry in enumerate(entries, 1):
        try:
            rows.append(_row(_from_format_1(entry) if table["format"] == 1 else entry))
            if rows[-1].name in (row.name for row in rows[:-1]):
                raise UsageError(f"an earlier row is called {rows[-1].name} too")
        except ValueError as error:
            raise UsageError(f"{file}, row {number}: {error}") from None
    return rows


def _from_format_1(entry: dict[str, Any]) -> dict[str, Any]:
    """Its rows ran the dist tests in the folder `suites`."""
    if not Path("suites").is_dir() or not isinstance(pytest := entry.get("pytest", ""), str):
        return entry
    return {"tests": ["suites"]} | entry | {"pytest": f"-m dist {pytest}"}


def _row(entry: dict[str, Any]) -> Row:
    for key, value in entry.items():
        require_known("key", key, ("name", *_LISTS, *_STRINGS, "suites"))
        if key in _LISTS and not (type(value) is list and all(type(s) is str for s in value)):
            raise UsageError(f"{key} must be a list of strings")
        if key in _STRINGS and type(value) is not str:
            raise UsageError(f"{key} must be a string")
    name, install, suites = entry.get("name"), entry.get("install"), entry.get("suites", False)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError("it needs a name, of letters, digits, dots and dashes")
    if not isinstance(suites, bool | str):
        raise UsageError("suites must be true, false, or a string of pytest's arguments")
    models = [f"--dist-models={file}" for file in entry.get("models", ())]
    if entry.get("tests") == [] and suites is False and not models:
        raise UsageError("it has no tests, no models and no suites")
    tests = (*entry.get("tests", ()), *shlex.split(entry.get("pytest", "")))
    if isinstance(suites, str):
        choice = shlex.split(suites)
    else:
        choice = [] if suites else ["--dist-models-only"]
    return Row(
        name=name,
        python=entry.get("python", sys.executable),
        install=None if install is None else tuple(tuple(shlex.split(s)) for s in install),
        tests=None if entry.get("tests") == [] else tests,
        suites=(*models, *choice) if models or suites is not False else None,
    )
