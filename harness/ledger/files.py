"""Reads ledger files. A mistake in one is an error: a waiver must never be wider than meant."""

import dataclasses
import difflib
import math
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from harness.case import (
    CHECKPOINT_FORMS,
    CHECKS,
    COMPILED,
    INITS,
    JUDGES,
    OPTIMIZERS,
    OWN,
    PRECISIONS,
    RESUMES,
    Case,
    OptionValue,
    UsageError,
    require_known,
    unknown,
)
from harness.engines.catalog import declarations_of
from harness.engines.rules import Condition, conditions
from harness.judge import quantities as judged
from harness.ledger.bugs import Bug
from harness.ledger.signature import Signature, measures_of
from harness.workload.traits import ModelTraits

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
QUANTITIES = (*judged.QUANTITIES, *(name for own in CHECKS.values() for name in own.quantities))
SITUATIONS = (*judged.SITUATIONS, *(name for own in CHECKS.values() for name in own.situations))
TEXT_KEYS = ("id", "library", "versions", "title", "cause", "reproducer", "link", "crash")
LIST_KEYS = {
    "engine": str,
    "quantity": str,
    "situation": str,
    "when": dict,
    "unless": dict,
    "sometimes": dict,
    "signature": dict,
    "doubts": str,
}


def built_in_files() -> list[Path]:
    return sorted(Path(__file__).with_name("entries").glob("*.toml"))


def read_ledgers(paths: Iterable[Path]) -> list[Bug]:
    bugs: dict[str, Bug] = {}
    for path in paths:
        try:
            for bug in _bugs_of(tomllib.loads(path.read_text(encoding="utf-8-sig"))):
                if bugs.setdefault(bug.id, bug) is not bug:
                    raise UsageError(f"another entry already has the id {bug.id!r}")
        except RecursionError:
            raise UsageError(f"cannot read the ledger {path}: it is nested too deeply") from None
        except (OSError, ValueError, OverflowError) as error:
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
    timeout = _timeout_of(entry)
    for key, value in entry.items():
        require_known("key", key, [*TEXT_KEYS, *LIST_KEYS, "timeout", "other_releases"])
        if key == "other_releases" and not isinstance(value, bool):
            raise UsageError(f"{key} must be true or false, not {value!r}")
        if key in ("timeout", "other_releases"):
            continue
        items = _listed(value) if key in LIST_KEYS else [value]
        if not all(isinstance(item, LIST_KEYS.get(key, str)) for item in items):
            kind = "a table" if LIST_KEYS.get(key) is dict else "text in quotes"
            raise UsageError(f"{key} must be {kind}, not {value!r}")
    quantities = _names("quantity", entry, QUANTITIES)
    # A race may be in a user's own test, which has no engine.
    for key in ("id", "cause") if quantities == ("race",) else ("id", "engine", "cause"):
        if not entry.get(key):
            raise UsageError(f"{key} is missing")
    if bool(entry.get("quantity")) == bool(entry.get("crash")):
        raise UsageError("name the kind of failure with either `quantity` or `crash`")

    engines = _listed(entry.get("engine", []))
    valid = _valid_conditions(engines)
    signatures = tuple(
        _signature(t, quantities, valid) for t in _listed(entry.get("signature", []))
    )
    if ("race" in quantities) != any(signature.places for signature in signatures):
        raise UsageError('quantity "race" goes with a signature that names the two `places`')
    return Bug(
        id=entry["id"],
        engines=engines,
        library=entry.get("library"),
        versions=SpecifierSet(entry.get("versions", "")),
        title=entry.get("title") or entry["cause"],
        cause=entry["cause"],
        reproducer=entry.get("reproducer"),
        link=entry.get("link"),
        when=_conditions(entry.get("when", {}), valid),
        unless=_conditions(entry.get("unless", []), valid),
        sometimes=_conditions(entry.get("sometimes", []), valid),
        quantities=quantities,
        situations=_names("situation", entry, SITUATIONS),
        signatures=signatures,
        doubts=_listed(entry.get("doubts", [])),
        crash=re.compile(entry["crash"]) if entry.get("crash") else None,
        timeout=timeout,
        other_releases=entry.get("other_releases", False),
    )


def _names(key: str, table: dict[str, Any], valid: Sequence[str]) -> tuple[str, ...]:
    """However they are capitalised. One that does not exist would never match."""
    names = tuple(" ".join(str(name).lower().split()) for name in _listed(table.get(key, [])))
    for name in names:
        if name not in valid:
            nearest = difflib.get_close_matches(name, valid, n=1, cutoff=0)[0]
            raise UsageError(f"unknown {key} {name!r}; the nearest is {nearest!r}")
    return names


def _signature(
    table: dict[str, Any], of_entry: Sequence[str], valid: dict[str, list[OptionValue] | None]
) -> Signature:
    quantities = _names("quantity", table, QUANTITIES)
    if not of_entry or not set(quantities) <= set(of_entry):
        raise UsageError("a signature must be of a quantity that its entry names")
    situations = _names("situation", table, SITUATIONS)
    return Signature(
        when=_conditions(table.get("when", {}), valid),
        unless=_conditions(table.get("unless", []), valid),
        quantities=quantities,
        situations=situations,
        **measures_of(table),
    )


def _timeout_of(entry: dict[str, Any]) -> float | None:
    if "timeout" not in entry:
        return None
    if not entry.get("crash"):
        raise UsageError("`timeout` is for a hang, and goes with `crash`")
    seconds = entry["timeout"]
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise UsageError(f"timeout must be a positive number of seconds, not {seconds!r}")
    return float(seconds)


def _valid_conditions(engines: Iterable[str]) -> dict[str, list[OptionValue] | None]:
    """What a condition can ask about, with the valid values where there is a list of them."""
    valid: dict[str, list[OptionValue] | None] = {
        field.name: [False, True] if field.type is bool else None
        for kind in (Case, ModelTraits)
        for field in dataclasses.fields(kind)
        if field.name not in ("options", "model_config")
    }
    valid |= {
        "check": [*CHECKS],
        "precision": [*PRECISIONS],
        "optimizer": [*OPTIMIZERS, OWN],
        "judge": [*JUDGES],
        "checkpoint_form": [*CHECKPOINT_FORMS],
        "resume": [*RESUMES],
        "init": [*INITS],
        "compile": [*COMPILED],
        "resume_world_size": [False, True],
        "clip": [False, True],
        "backend": ["gloo", "nccl", "emulated"],
        "device": ["cpu", "cuda"],
    }
    for engine in engines:
        for name, values in declarations_of(engine).choices().items():
            valid[name] = [*(valid.get(name) or []), *values]
    return valid


def _can_hold(key: str, value: Any) -> bool:
    if key == "model":
        # Until something has imported the registry, and with it torch, no case is to be run.
        registry = sys.modules.get("components_to_test.registry")
        return (
            not registry
            or ":" in str(value)
            or value in registry.non_distributed_component_funcs.names()
        )
    texts = [
        f.name for kind in (Case, ModelTraits) for f in dataclasses.fields(kind) if f.type is str
    ]
    return isinstance(value, str if key in texts else int)


def _conditions(tables: Any, valid: dict[str, list[OptionValue] | None]) -> tuple[Condition, ...]:
    read = conditions(tables)
    for condition in read:
        for key, values in condition.items():
            require_known("condition", key, valid)
            if choices := valid[key]:
                for value in values:
                    # By type as well, or `clip = 1.0` would be read as true.
                    if not any(value == c and type(value) is type(c) for c in choices):
                        raise unknown(key, value, choices)
            elif never := [value for value in values if not _can_hold(key, value)]:
                # No error, since one ledger may serve runs with and without a user's models.
                warnings.warn(
                    f"no case has {key} = {never[0]!r}, which the ledger names", stacklevel=1
                )
    return read
