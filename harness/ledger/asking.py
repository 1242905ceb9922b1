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
_VALUES: dict[tuple[str, Any], str] = {
    ("check", "numerics"): "plain training",
    ("check", "overflow"): "an inf or NaN",
    ("check", "checkpoint"): "a checkpoint",
    ("check", "growth"): "a step that grows the loss scale",
    ("resume", "new"): "a resume in a new engine",
    ("resume", "used"): "a load into an engine that has run",
    ("resume", "after_skip"): "a save just after a skipped step",
    ("resume", "torch"): "a checkpoint that passes through plain torch",
    ("resume", "weights"): "a load of the weights alone",
    ("optimizer", "own"): "the model's own optimizer",
    ("short_last_step", True): "an epoch whose last step has fewer micro-batches",
    ("average_tokens", False): "average_tokens_across_devices off",
    ("forward", "module"): "a loss that does not come from the engine's output",
    ("forwards_first", True): "several forward passes before their backward passes",
    ("tells_accumulation", False): "several backward passes to a configured step",
    ("tells_accumulation", True): "gradient_accumulation_steps in the config",
    ("backward", "engine"): "engine.backward",
    ("backward", "undivided"): "scale_wrt_gas=False",
    ("backward", "tensor"): "Tensor.backward",
    ("boundary", "counted"): "no boundary that is set by hand",
    ("boundary", "coalesced"): "coalesce_grad_reduction",
}


class Exposure(NamedTuple):
    """A bug that the known settings do not rule out, and its conditions that they leave open."""

    bug: Bug
    # One of these must hold too, and none of `unless`.
    needs: tuple[Condition, ...]
    unless: tuple[Condition, ...]


def exposure_to(bug: Bug, known: Facts) -> Exposure | None:
    needs, unless = (_left_open(tables, known) for tables in (bug.when, bug.unless))
    if not needs or {} in unless:
        return None
    return Exposure(bug, needs, unless)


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
        tables = [{**table, "check": ("growth",)} for table in tables]
    return "; or ".join(" and ".join(map(_phrase, t.items())) for t in tables if t)


def _phrase(setting: tuple[str, Sequence[Any]]) -> str:
    key, values = setting
    if key in _MODELS:
        return f"a model {'with' if values[0] else 'without'} {_MODELS[key]}"
    if key in _SWITCHES:
        return _SWITCHES[key] if values[0] else f"no {_SWITCHES[key]}"
    if all((key, value) in _VALUES for value in values):
        return " or ".join(_VALUES[key, value] for value in values)
    if key == "optimizer":
        return " or ".join(_VALUES.get((key, value), f"the optimizer {value}") for value in values)
    choices = " or ".join(
        spell(value).rpartition(".")[2] if key == "class_name" else spell(value) for value in values
    )
    return {
        "class_name": f"the model {choices}",
        "model": f"a model like the built-in {choices}",
        "world_size": f"{choices} ranks" if choices != "1" else "1 rank",
        "precision": choices,
        "accumulate": f"accumulation {choices}",
        "device": f"ranks on {choices}",
        "checkpoint_form": f"a {choices} checkpoint",
    }.get(key, f"{key} {choices}")


def as_in_the_matrix(settings: Facts) -> dict[str, Any]:
    """Entries name the counts that the matrix has, and its largest stands for any larger."""
    counts = {}
    if settings.get("accumulate", 1) > 2:
        counts["accumulate"] = 4
    if settings.get("world_size", 1) > 8:
        counts["world_size"] = 8
    return counts


def ways_round(
    exposure: Exposure, known: Facts, choices: Mapping[str, Sequence[Any]], silent: Sequence[Bug]
) -> Iterator[str]:
    """Each setting whose change alone avoids it, and leads to no other of these in its place."""
    new = [bug for bug in silent if not exposure_to(bug, known)]

    def is_safe(changed: Facts) -> bool:
        others = filter(None, (exposure_to(bug, changed) for bug in new))
        needs = (table for other in others for table in other.needs)
        return not exposure_to(exposure.bug, changed) and not any(
            _implies(needed, table) for table in needs for needed in exposure.needs
        )

    for key, values in choices.items():
        if safe := [value for value in values if key in known and is_safe({**known, key: value})]:
            yield _phrase((key, safe))


def nearest_with_fewest(
    bugs: Sequence[Bug], library: str, release: Version
) -> tuple[Version, list[Bug]]:
    """With those of them that were not measured to be absent there. A newer release wins a tie."""
    releases = sorted({*releases_of(library), release})
    left = {r: [bug for bug in bugs if bug.on(str(r)) is not Seen.NO_BUG] for r in releases}
    here = releases.index(release)
    best = min(reversed(releases), key=lambda r: (len(left[r]), abs(releases.index(r) - here)))
    return best, left[best]
