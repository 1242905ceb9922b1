"""The cases of each tier: covering arrays within each ZeRO stage or sharding mode."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.case import Case
from harness.engines.declarations import Declarations
from harness.ledger.bugs import concerning
from harness.matrix.alone import cases_alone
from harness.matrix.covering import Space, fewest
from harness.matrix.goals import Axes, Goal, Row, goals_of
from harness.matrix.mode import COMMON_AXES, MASKS, Mode, families_of, modes_of, plainest_backend
from harness.matrix.routes import RouteAssigner
from harness.matrix.singles import single_cases
from harness.workload.finding import is_built_in
from harness.workload.traits import ModelTraits

# What each mode runs with its default options. The smoke tier is a few of those rows.
DEFAULTS_GROUPS = [("check", "precision"), ("world_size",), ("accumulate", "precision"), ("clip",)]
SMOKE_AXES = ("check", "precision", "world_size", "accumulate", "clip")
# These multiply the time of the registry's transformers, which is most of a tier's.
SLOW_AXES = ("world_size", "accumulate", "no_sync", "clip")
NIGHTLY_AXES: Axes = {"world_size": (2, 3, 4, 1, 8), "seed": tuple(range(6))}
# Triples with the model, the seed, one rank or eight would take hours, so those stay at pairs.
PAIRS_ONLY = ("model", "seed")
TRIPLES_AXES: Axes = {**NIGHTLY_AXES, "world_size": (2, 3, 4)}


class Array(NamedTuple):
    mode: Mode
    rows: list[Row]

    @property
    def sound_rows(self) -> list[Row]:
        """A row that crashes covers nothing."""
        return [row for row in self.rows if not self.mode.refusal(row, self.mode.crashes)]

    def extend(
        self,
        space: Space,
        groups: Sequence[tuple[str, ...]],
        given: list[Row],
        left_out: Collection[Goal] = (),
    ) -> None:
        rows = self.mode.cover(space, groups, given, costs=self.mode.costs, left_out=left_out)
        self.rows.extend(rows[len(given) :])


def cases_of(
    engine: type[Declarations], models: Mapping[str, ModelTraits], tier: str
) -> list[Case]:
    """Each tier holds the one below it. Cases that can share warm ranks stand together."""
    modes = list(modes_of(engine, models))
    families = list(families_of(modes))
    cases = [case for family in families for case in _cases_of_family(family, tier)]
    if modes and tier != "smoke":
        cases += _witnesses(modes, cases, "emulated")
    cases += [case for family in families for case in single_cases(family, tier)]
    if modes and tier == "full":
        cases += _single_witnesses(modes, cases)
    if tier != "smoke":
        cases += [case for family in families for mode in family for case in cases_alone(mode)]
    unique = {case.id: case for case in cases}.values()
    crashes = modes[0].crashes if modes else []

    def place(case: Case) -> tuple[tuple[str, ...], str, int, bool]:
        known = concerning(crashes, case, plainest_backend(engine, case))
        return engine.preload_for(case), engine.pool_for(case), case.world_size, bool(known)

    return sorted(unique, key=place)  # a crash ends its ranks, so it comes last


def _cases_of_family(modes: Sequence[Mode], tier: str) -> list[Case]:
    first, engine = modes[0], modes[0].engine
    arrays = [Array(mode, _smoke_rows(mode)) for mode in modes]
    variants = (replace(first, options=options) for options in engine.smoke_variants)
    others = _cases_in([Array(v, _smoke_rows(v)) for v in variants if v.backend == first.backend])
    cases = _cases_in(arrays) + others
    unblinded: list[Case] | None = None
    for widened in _widened(arrays, tier):
        unblinded = [*_unblinded(arrays)] if unblinded is None else unblinded
        cases = _cases_in(widened) + others
        # The full tier's own stay in the nightly one, though its arrays may reach their bugs.
        added = [case for case in engine.pinned if case.model in first.models]
        added += _witnesses(modes, cases + added, first.backend)
        cases, others = cases + added, others + added
    return cases + (unblinded or [])


def _unblinded(arrays: Sequence[Array]) -> Iterator[Case]:
    """The pairs that lie only in cases where the ledger would excuse any wrong gradient."""
    for mode, rows in arrays:
        sighted = mode.sighted(mode.space({}))
        seeing = [row for row in rows if not sighted.refusal(row)]
        if len(seeing) < len(Array(mode, rows).sound_rows):
            extended = Array(mode, [])
            extended.extend(sighted, mode.groups(2, without=PAIRS_ONLY), seeing)
            yield from map(mode.case, extended.rows)


def _cases_in(arrays: Sequence[Array]) -> list[Case]:
    return [case for mode, rows in arrays for case in (_loose_case(mode), *map(mode.case, rows))]


def _widened(arrays: list[Array], tier: str) -> Iterator[list[Array]]:
    """The arrays of each tier above smoke, up to this one.

    They grow without routes, so that those change no other value of any row.
    """
    routed = [Array(mode, list(rows)) for mode, rows in arrays]
    routes = RouteAssigner()
    for widen in {"smoke": (), "full": WIDENINGS[:1], "nightly": WIDENINGS}[tier]:
        sizes = [len(array.rows) for array in arrays]
        widen(arrays)
        _make_up_for_each_backend(arrays)
        for (mode, rows), size, result in zip(arrays, sizes, routed, strict=True):
            result.rows.extend(routes.assign(mode, rows[size:], thorough=widen is WIDENINGS[1]))
            result.rows.extend(routes.remainder(mode, rows))
        yield routed


def _make_up_for_each_backend(arrays: Sequence[Array]) -> None:
    """Rows that crash only on GPUs, or cannot run without one, cover nothing there."""
    for array, backend in itertools.product(arrays, ("gloo", "emulated")):
        if array.mode.backend == "emulated":
            continue
        there = Array(replace(array.mode, runs_on=backend), array.rows)
        sound = there.sound_rows
        if lost := [row for row in array.sound_rows if row not in sound]:
            mode, pairs = there.mode, there.mode.groups(2)
            held = {frozenset((a, row[a]) for a in pair) for row in lost for pair in pairs}
            space = mode.sound(mode.space({}))
            there.extend(space, pairs, sound, set(goals_of(space.axes, pairs)) - held)


def _loose_case(mode: Mode) -> Case:
    plainest = next(filter(None, (space.first() for space in _defaults_spaces(mode))))
    return replace(mode.case(plainest), judge="loose")


def _smoke_rows(mode: Mode) -> list[Row]:
    def with_scaling(row: Row) -> Row:
        """Only an overflow in fp16 makes the loss scale back off and grow again."""
        return row | {"scaling": (row["check"], row["precision"]) == ("overflow", "fp16")}

    spaces = _defaults_spaces(mode)
    rows: list[Row] = []
    for space in spaces:
        rows = mode.cover(space, DEFAULTS_GROUPS, rows)
    kept = fewest(list(map(with_scaling, rows)), (*SMOKE_AXES, "scaling"), MASKS)
    return [*(row for row in rows if with_scaling(row) in kept), *_users_rows(mode, spaces)]


def _users_rows(mode: Mode, spaces: Sequence[Space]) -> Iterator[Row]:
    """The plainest row for each model of the user's, which a draw might leave out."""
    for name in itertools.filterfalse(is_built_in, mode.models):
        everywhere = (*spaces, mode.sound(mode.space({})))
        own = (Space({**space.axes, "model": [name]}, space.refusal) for space in everywhere)
        yield from itertools.islice(filter(None, (space.first() for space in own)), 1)


def _widen_to_full(arrays: Sequence[Array]) -> None:
    for number, array in enumerate(arrays):
        mode = array.mode
        for space in _defaults_spaces(mode):
            array.extend(space, DEFAULTS_GROUPS, array.rows)
        dealt = enumerate(_slow_pairs(mode))
        others = {goal for turn, goal in dealt if turn % len(arrays) != number}
        array.extend(mode.sound(mode.space({})), mode.groups(2), array.sound_rows, others)
    _cover_together(arrays, {}, _pairs_with_the_model)  # what a mode was dealt, and refuses


def _slow_pairs(mode: Mode) -> list[Goal]:
    """The pairs that are dealt out among an engine's modes, and not run in each."""
    large = [
        name for name in map(str, mode.axes["model"]) if mode.is_large(name) and is_built_in(name)
    ]
    slow = [(axis, value) for axis in SLOW_AXES for value in COMMON_AXES[axis][1:]]
    return [frozenset({("model", name), setting}) for name in large for setting in slow]


def _pairs_with_the_model(mode: Mode) -> list[tuple[str, ...]]:
    return [pair for pair in mode.groups(2) if "model" in pair]


def _widen_to_nightly(arrays: Sequence[Array]) -> None:
    for array in arrays:
        mode = array.mode
        array.extend(mode.sound(mode.space({})), mode.groups(2), array.sound_rows)
        wider = mode.sound(mode.space(NIGHTLY_AXES))
        array.extend(wider, mode.groups(2, without=["model"]), array.sound_rows)
        sighted = mode.sighted(mode.space(TRIPLES_AXES))
        seeing = [row for row in array.rows if not sighted.refusal(row)]
        array.extend(sighted, mode.groups(2, without=PAIRS_ONLY), seeing)
    _cover_together(arrays, NIGHTLY_AXES, _pairs_with_the_model)
    # The triples that have a mode's own axis are the pairs within it.
    _cover_together(arrays, TRIPLES_AXES, lambda mode: mode.groups(3, without=PAIRS_ONLY))


WIDENINGS = (_widen_to_full, _widen_to_nightly)


def _cover_together(
    arrays: Sequence[Array], axes: Axes, groups: Callable[[Mode], Sequence[tuple[str, ...]]]
) -> None:
    """Each combination in some mode of the engine."""
    for array in arrays:
        given = [row for each in arrays for row in each.sound_rows]
        array.extend(array.mode.sound(array.mode.space(axes)), groups(array.mode), given)


def _witnesses(modes: Sequence[Mode], cases: Sequence[Case], backend: str) -> list[Case]:
    """A case for each known bug that the arrays do not reach, so that its fix shows."""
    sound = [case for case in cases if not concerning(modes[0].crashes, case, backend)]
    witnesses = []
    for bug in modes[0].bugs:
        met = [case for case in (cases if bug.crash else sound) if bug.concerns(case, backend)]
        if not any(bug.must_show(case, backend) for case in met):
            found = [mode.case(row) for mode in modes if (row := mode.witness(bug, backend))]
            strict = [case for case in found if bug.must_show(case, backend)]
            witnesses += (strict or met or found)[:1]
    return witnesses


def _single_witnesses(modes: Sequence[Mode], cases: Sequence[Case]) -> Iterator[Case]:
    """From the nightly tier, a case for each known bug that only a single reaches."""
    engine = modes[0].engine
    nightly = functools.cache(
        lambda: [case for family in families_of(modes) for case in single_cases(family, "nightly")]
    )
    for bug in modes[0].bugs:
        if not any(bug.concerns(case, on) for case in cases for on in ("gloo", "emulated")):
            met = (c for c in nightly() if bug.concerns(c, plainest_backend(engine, c)))
            yield from itertools.islice(met, 1)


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
