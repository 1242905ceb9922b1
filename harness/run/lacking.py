"""A case that asks for options which the installed releases lack, and what is left without them."""

from collections.abc import Collection
from dataclasses import replace

from harness.case import Case
from harness.engines.declarations import refusal_of
from harness.engines.protocol import Engine
from harness.workload.traits import ModelTraits


def without(case: Case, options: Collection[str]) -> Case:
    return replace(case, options={n: v for n, v in case.options.items() if n not in options})


def rest_of(
    case: Case, engine: type[Engine], traits: ModelTraits, lacked: Collection[str] = ()
) -> Case | None:
    """With as many of its other options as can run. None if that leaves nothing of them."""

    def runs(other: Case) -> bool:
        return not refusal_of(engine, other, traits) and not engine.unsupported(other)

    free = [name for name in case.options if name not in (*engine.mode_axes, *lacked)]
    if set(lacked) & set(engine.mode_axes) or not runs(rest := without(case, [*free, *lacked])):
        return None
    for name in free * 2:  # one may need another that comes later
        if runs(more := replace(rest, options={**rest.options, name: case.options[name]})):
            rest = more
    kept = without(case, case.options.keys() - rest.options.keys())
    return kept if kept.options.keys() & free else None
