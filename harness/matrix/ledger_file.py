"""Reads ledger files. A mistake in one is an error: a waiver must never be wider than meant."""

import dataclasses
import re
import sys
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from harness.case import Case, UsageError, require_known
from harness.engines.catalog import engine_class
from harness.matrix.ledger import Bug, Condition
from harness.workload.traits import ModelTraits

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
TEXT_KEYS = ("id", "library", "versions", "title", "cause", "reproducer", "link", "crash")
LIST_KEYS = {"engine": str, "quantity": str, "situation": str, "when": dict, "unless": dict}


def built_in_files() -> list[Path]:
    return sorted(Path(str(resources.files("suites") / "ledger")).glob("*.toml"))


def read_ledgers(paths: Iterable[Path]) -> list[Bug]:
    bugs: dict[str, Bug] = {}
    for path in paths:
        try:
            for bug in _bugs_of(tomllib.loads(path.read_text(encoding="utf-8-sig"))):
                if bugs.setdefault(bug.id, bug) is not bug:
                    raise UsageError(f"another entry already has the id {bug.id!r}")
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the ledger {path}: {error}") from error
    return list(bugs.values())


def _bugs_of(document: dict[str, Any]) -> Iterable[Bug]:
    if "format" not in document:
        raise UsageError(f"it must begin with `format = {FORMAT}`")
    require_known("format", document["format"], [FORMAT])
    for key in document:
        require_known("key", key, ["format", "bug"])
    for number, entry in enumerate(_listed(document.get("bug", [])), 1):
        try:
            yield _bug_of(entry)
        except (ValueError, re.error) as error:
            raise UsageError(f"bug {number}: {error}") from error


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list) else (value,)


def _bug_of(entry: Any) -> Bug:
    if not isinstance(entry, dict):
        raise UsageError("write each entry as a [[bug]] table")
    for key, value in entry.items():
        require_known("key", key, [*TEXT_KEYS, *LIST_KEYS])
        items = _listed(value) if key in LIST_KEYS else [value]
        if not all(isinstance(item, LIST_KEYS.get(key, str)) for item in items):
            kind = "a table" if LIST_KEYS.get(key) is dict else "text in quotes"
            raise UsageError(f"{key} must be {kind}, not {value!r}")
    for key in ("id", "engine", "cause"):
        if not entry.get(key):
            raise UsageError(f"{key} is missing")
    if bool(entry.get("quantity")) == bool(entry.get("crash")):
        raise UsageError("name the kind of failure with either `quantity` or `crash`")

    engines = _listed(entry["engine"])
    keys = _condition_keys(engines)
    return Bug(
        id=entry["id"],
        engines=engines,
        library=entry.get("library"),
        versions=SpecifierSet(entry.get("versions", "")),
        title=entry.get("title", entry["cause"]),
        cause=entry["cause"],
        reproducer=entry.get("reproducer"),
        link=entry.get("link"),
        when=_conditions(entry.get("when", {}), keys),
        unless=_conditions(entry.get("unless", []), keys),
        quantities=_listed(entry.get("quantity", [])),
        situations=_listed(entry.get("situation", [])),
        crash=re.compile(entry["crash"]) if entry.get("crash") else None,
    )


def _condition_keys(engines: Iterable[str]) -> list[str]:
    fields = [field.name for kind in (Case, ModelTraits) for field in dataclasses.fields(kind)]
    options = [name for engine in engines for name in engine_class(engine).axes]
    return [key for key in dict.fromkeys([*fields, *options, "backend"]) if key != "options"]


def _conditions(tables: Any, keys: list[str]) -> tuple[Condition, ...]:
    for table in _listed(tables):
        for key in table:
            require_known("condition", key, keys)
        if not all(isinstance(value, bool) for value in _listed(table.get("clip", True))):
            raise UsageError("clip must be true (any clipping) or false")
    return tuple({key: _listed(value) for key, value in t.items()} for t in _listed(tables))
