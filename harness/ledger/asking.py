"""The bugs that a configuration can meet, where the model and more are not known."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.version import Version

from harness.case import spell
from harness.engines.rules import Condition, Facts
from harness.ledger.bugs import Bug
from harness.ledger.releases import Seen, releases_of

# What is said of a trait that is true, and of one that is false.
_MODELS = {
    "frozen": "frozen weights",
    "tied": "tied weights",
    "scalar": "a scalar parameter",
    "unused": "a parameter that some batch does not use",
    "routed": "layers that its data chooses, as experts",
    "alternating": "layers that it uses in turn",
    "reused": "a layer that it calls twice",
    "running_stats": "batch norm",
    "float_buffers": "a buffer of floats",
    "reentrant": "reentrant checkpointing",
    "mixed_dtypes": "a frozen base in 16 bits",
}
_SWITCHES = {
    "clip": "clipping",
    "no_sync": "no_sync",
    "recompute": "activation checkpointing",
    "two_groups": "several parameter groups",
    "schedule": "a scheduler",
    "dropout": "dropout",
    "resume_world_size": "a resume on another number of ranks",
}
_CHECKS = {"numerics": "plain training", "overflow": "an inf or NaN", "checkpoint": "a checkpoint"}


class Meeting(NamedTuple):
    bug: Bug
    # One of these must hold too, and none of `unless`.
    needs: tuple[Condition, ...]
    unless: tuple[Condition, ...]


def meeting(bug: Bug, known: Facts) -> Meeting | None:
    needs, unless = (_left_open(tables, known) for tables in (bug.when, bug.unless))
    if not needs or {} in unless:
        return None
    return Meeting(bug, needs, unless)


def _left_open(tables: Sequence[Condition], known: Facts) -> tuple[Condition, ...]:
    possible = (t for t in tables if all(known[k] in t[k] for k in t.keys() & known.keys()))
    rests = [{key: values for key, values in t.items() if key not in known} for t in possible]
    unique = [rest for number, rest in enumerate(rests) if rest not in rests[:number]]
    return tuple(a for a in unique if not any(a is not b and _implies(a, b) for b in unique))


def _implies(narrow: Condition, wide: Condition) -> bool:
    return all(key in narrow and set(narrow[key]) <= set(values) for key, values in wide.items())


def in_words(tables: Sequence[Condition], situations: Sequence[str] = ()) -> str:
    """Only some of our checks run until the scale grows, and all real training does."""
    if [*situations] == ["scale grows"]:
        tables = [{**table, "check": ("a step that grows the loss scale",)} for table in tables]
    return "; or ".join(" and ".join(map(_phrase, t.items())) for t in tables if t)


def _phrase(setting: tuple[str, Sequence[Any]]) -> str:
    key, values = setting
    if key in _MODELS:
        return f"a model {'with' if values[0] else 'without'} {_MODELS[key]}"
    if key in _SWITCHES:
        return "no " * (not values[0]) + _SWITCHES[key]
    if key == "check":
        return " or ".join(_CHECKS.get(value, value) for value in values)
    choices = " or ".join(
        spell(value).rpartition(".")[2] if key == "class_name" else spell(value) for value in values
    )
    return {
        "class_name": f"the model {choices}",
        "model": f"a model like the built-in {choices}",
        "world_size": f"{choices} rank{'s' * (choices != '1')}",
        "precision": choices,
        "accumulate": f"accumulation {choices}",
        "optimizer": f"--optimizer {choices}",
        "device": f"ranks on {choices}",
    }.get(key, f"{key} {choices}")


def ways_round(bug: Bug, known: Facts, choices: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    """Each setting whose change alone would avoid it."""
    for key, values in choices.items():
        if safe := [
            value for value in values if key in known and not meeting(bug, {**known, key: value})
        ]:
            yield _phrase((key, safe))


def nearest_without(bugs: Sequence[Bug], library: str, release: Version) -> Version | None:
    """Of the releases on which each of these was measured to be absent. A newer one wins a tie."""
    releases = sorted({*releases_of(library), release})
    clear = [r for r in releases if all(bug.on(str(r)) is Seen.NO_BUG for bug in bugs)]
    here = releases.index(release)
    return min(reversed(clear), key=lambda r: abs(releases.index(r) - here), default=None)
