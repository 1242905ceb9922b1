"""The cases of each tier: covering arrays within each ZeRO stage or sharding mode."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from harness.case import Case
from harness.engines.protocol import Engine
from harness.matrix.covering import Space, fewest
from harness.matrix.goals import Axes, Row
from harness.matrix.ledger import concerning
from harness.matrix.mode import COMMON_AXES, MASKS, Mode, modes_of
from harness.workload.model import is_built_in
from harness.workload.traits import ModelTraits

__all__ = ["COMMON_AXES", "MASKS", "Mode", "cases_of", "modes_of"]

# What each mode runs with its default options. The smoke tier is a few of those rows.
DEFAULTS_GROUPS = [("check", "precision"), ("world_size",), ("accumulate", "precision"), ("clip",)]
SMOKE_AXES = ("check", "precision", "world_size", "accumulate", "clip")
NIGHTLY_AXES: Axes = {"world_size": (2, 3, 4, 1, 8), "seed": tuple(range(6))}
# Triples with the model, the seed, one rank or eight would take hours, so those stay at pairs.
PAIRS_ONLY = ("model", "seed")
TRIPLES_AXES: Axes = {**NIGHTLY_AXES, "world_size": (2, 3, 4)}


def cases_of(engine: type[Engine], models: Mapping[str, ModelTraits], tier: str) -> list[Case]:
    """Each tier holds the one below it. Cases that can share warm ranks stand together."""
    modes = list(modes_of(engine, models))
    variants = [Mode(engine, options, models) for options in engine.smoke_variants]
    rows = [_rows_of(mode, tier) for mode in modes]
    if tier == "nightly":
        _add_triples(modes, rows)
    rows += [_rows_of(mode, "smoke") for mode in variants]
    cases = []
    for mode, own in zip([*modes, *variants], rows, strict=True):
        cases += [_loose_case(mode), *map(mode.case, own)]
    if tier != "smoke":
        cases += [case for case in engine.pinned if case.model in models]
        cases += _witnesses(modes, cases)
    unique = {case.id: case for case in cases}.values()
    crashes = modes[0].crashes if modes else []

    def place(case: Case) -> tuple[tuple[str, ...], int, bool]:
        return engine.preload_for(case), case.world_size, bool(concerning(crashes, case, "gloo"))

    return sorted(unique, key=place)  # a crash ends its ranks, so it comes last


def _loose_case(mode: Mode) -> Case:
    plainest = next(filter(None, (space.first() for space in _defaults_spaces(mode))))
    return replace(mode.case(plainest), judge="loose")


def _rows_of(mode: Mode, tier: str) -> list[Row]:
    spaces = _defaults_spaces(mode)
    rows: list[Row] = []
    for space in spaces:
        rows = mode.cover(space, DEFAULTS_GROUPS, rows)
    rows = [*_smoke_rows(rows), *_users_rows(mode, spaces)]
    if tier != "smoke":
        for space in spaces:
            rows = mode.cover(space, DEFAULTS_GROUPS, rows, costs=mode.costs)
        rows = _widen(mode, rows, tier)
    return rows


def _smoke_rows(rows: list[Row]) -> list[Row]:
    def with_scaling(row: Row) -> Row:
        """Only an overflow in fp16 makes the loss scale back off and grow again."""
        return row | {"scaling": (row["check"], row["precision"]) == ("overflow", "fp16")}

    kept = fewest(list(map(with_scaling, rows)), (*SMOKE_AXES, "scaling"), MASKS)
    return [row for row in rows if with_scaling(row) in kept]


def _users_rows(mode: Mode, spaces: Sequence[Space]) -> Iterator[Row]:
    """The plainest row for each model of the user's, which a draw might leave out."""
    for name in itertools.filterfalse(is_built_in, mode.models):
        everywhere = (*spaces, mode.sound(mode.space({})))
        own = (Space({**space.axes, "model": [name]}, space.refusal) for space in everywhere)
        yield from itertools.islice(filter(None, (space.first() for space in own)), 1)


def _widen(mode: Mode, defaults: list[Row], tier: str) -> list[Row]:
    pairs = list(itertools.combinations(mode.axes, 2))
    full = mode.sound(mode.space({}))
    rows = [row for row in defaults if not full.refusal(row)]  # one that crashes covers nothing
    rows = mode.cover(full, pairs, rows, costs=mode.costs)
    if tier == "nightly":
        rows = mode.cover(mode.sound(mode.space(NIGHTLY_AXES)), pairs, rows, costs=mode.costs)
        sighted = mode.sighted(mode.space(TRIPLES_AXES))
        seeing = [row for row in rows if not sighted.refusal(row)]
        options = [pair for pair in pairs if not set(pair) & set(PAIRS_ONLY)]
        rows += mode.cover(sighted, options, seeing, costs=mode.costs)[len(seeing) :]
    return [*defaults, *rows]


def _add_triples(modes: Sequence[Mode], rows: Sequence[list[Row]]) -> None:
    """Over the engine's axes. Those with a mode's own are the pairs within it, and are there."""
    given = [
        row
        for mode, own in zip(modes, rows, strict=True)
        for row in own
        if not mode.refusal(row, mode.crashes)
    ]
    for mode, own in zip(modes, rows, strict=True):
        triples = list(itertools.combinations([a for a in mode.axes if a not in PAIRS_ONLY], 3))
        space = mode.sound(mode.space(TRIPLES_AXES))
        added = mode.cover(space, triples, given, costs=mode.costs)[len(given) :]
        own += added
        given += added


def _witnesses(modes: Sequence[Mode], cases: Sequence[Case]) -> list[Case]:
    """A case for each known crash that has none yet, so that its fix shows."""
    witnesses = []
    for bug in modes[0].crashes if modes else ():
        if not any(bug.must_show(case, "gloo") for case in cases):
            found = [mode.case(row) for mode in modes if (row := mode.witness(bug))]
            witnesses += sorted(found, key=lambda case: not bug.must_show(case, "gloo"))[:1]
    return witnesses


def _defaults_spaces(mode: Mode) -> tuple[Space, ...]:
    """The engine's default options on two and three ranks, or as near as the mode allows.

    Each space takes over what the one before it cannot reach, because of known bugs.
    """
    defaults = {name: values[:1] for name, values in mode.axes.items() if name in mode.engine.axes}
    small = {"accumulate": (1, 2), "seed": (0,)}
    narrowings = [{**defaults, "world_size": (2, 3)}, {**defaults, "world_size": (4,)}, {}]
    spaces = (mode.space({**narrowing, **small}) for narrowing in narrowings)
    space = next((space for space in spaces if space.first() is not None), mode.space({}))
    return mode.sighted(space), mode.sound(space), space
