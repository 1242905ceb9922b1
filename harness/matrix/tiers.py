"""The cases of each tier: covering arrays within each ZeRO stage or sharding mode."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.case import CHECKS, OPTIMIZERS, PRECISIONS, Case, Options, UsageError
from harness.engines.protocol import Engine, refusal_of
from harness.matrix.cheapening import Costs
from harness.matrix.covering import Space, cover, fewest
from harness.matrix.goals import Axes, Row
from harness.matrix.ledger import Bug, Condition, concerning
from harness.matrix.ledger_file import built_in_files, read_ledgers
from harness.workload.model import is_built_in
from harness.workload.traits import ModelTraits

COMMON_AXES: Axes = {
    "check": CHECKS,
    "precision": PRECISIONS,
    "world_size": (2, 3, 4, 1),
    "accumulate": (1, 2, 4),
    "no_sync": (False, True),
    "clip": (None, 1.0),
    "recompute": (False, True),
    "optimizer": OPTIMIZERS,
    "two_groups": (False, True),
    "schedule": (False, True),
    "seed": (0, 1, 2),
}
NIGHTLY_AXES: Axes = {"world_size": (2, 3, 4, 1, 8), "seed": tuple(range(6))}
# Triples with the model, the seed, one rank or eight would take hours, so those stay at pairs.
PAIRS_ONLY = ("model", "seed")
TRIPLES_AXES: Axes = {**NIGHTLY_AXES, "world_size": (2, 3, 4)}
# What each mode runs with its default options. The smoke tier is a few of those rows.
DEFAULTS_GROUPS = [("check", "precision"), ("world_size",), ("accumulate", "precision"), ("clip",)]
SMOKE_AXES = ("check", "precision", "world_size", "accumulate", "clip")
# What a value multiplies a case's time by, fitted to a run of the full tier on two cores.
COSTS: Costs = {
    "check": {"numerics": 1.0, "overflow": 1.5, "checkpoint": 2.1},
    "world_size": {2: 1.0, 3: 1.6, 4: 2.1, 8: 5.0},
    "accumulate": {1: 1.0, 2: 1.3, 4: 1.8},
    "recompute": {False: 1.0, True: 1.15},
}
LARGE_MODEL_ELEMENTS = 1000
LARGE_MODEL_COST = 2.5
# Clipping erases errors of scale, and one rank shards nothing. So a case with either vouches
# only for the pairs that this value is part of.
MASKS = {"clip": 1.0, "world_size": 1}


@dataclass(frozen=True)
class Mode:
    """One ZeRO stage or sharding mode of one engine."""

    engine: type[Engine]
    options: Options
    models: Mapping[str, ModelTraits]

    @property
    def costs(self) -> Costs:
        large = {name for name in self.models if self.models[name].elements > LARGE_MODEL_ELEMENTS}
        models = {name: LARGE_MODEL_COST if name in large else 1.0 for name in self.models}
        return {"model": models, **COSTS}

    @property
    def axes(self) -> Axes:
        own = {name: v for name, v in self.engine.axes.items() if name not in self.options}
        # The first that the mode accepts is the loose judge's, which must not become a user's.
        by_size = sorted(
            self.models, key=lambda n: (not is_built_in(n), self.models[n].elements, n)
        )
        return {"model": by_size, **COMMON_AXES, **own}

    def case(self, row: Row) -> Case:
        changed = {
            name: row[name]
            for name, values in self.engine.axes.items()
            if name not in self.options and row[name] != values[0]
        }
        common = {name: row[name] for name in COMMON_AXES}
        options = {**self.options, **changed}
        return Case(model=row["model"], engine=self.engine.name, options=options, **common)

    def refusal(self, row: Row) -> str | None:
        try:
            return refusal_of(self.engine, self.case(row), self.models[row["model"]])
        except UsageError as error:
            return str(error)

    def space(self, narrowed: Axes) -> Space:
        return Space({**self.axes, **narrowed}, self.refusal)

    def sound(self, space: Space) -> Space:
        """The space without the cases that the built-in ledger knows to crash."""
        return Space(space.axes, lambda row: self.refusal(row) or self._crashes_of(row) or None)

    def witness(self, bug: Bug) -> Row | None:
        """The plainest row that meets this crash and no other."""

        def refusal(row: Row) -> str | None:
            if reason := self.refusal(row):
                return reason
            crashes = self._crashes_of(row)
            return None if crashes == bug.id else f"it meets {crashes or 'no crash'}"

        spaces = (Space(self._axes_within(condition), refusal) for condition in bug.when)
        return next(filter(None, (s.first() for s in spaces if all(s.axes.values()))), None)

    def _crashes_of(self, row: Row) -> str:
        return " ".join(bug.id for bug in _known_crashes(self.case(row)))

    def _axes_within(self, condition: Condition) -> Axes:
        def fits(axis: str, value: Any) -> bool:
            facts = {**self.options, axis: value is not None if axis == "clip" else value}
            if axis == "model":
                facts |= vars(self.models[value])
            return all(facts[key] in condition[key] for key in facts.keys() & condition.keys())

        return {axis: [v for v in values if fits(axis, v)] for axis, values in self.axes.items()}

    def cover(
        self,
        space: Space,
        groups: Sequence[tuple[str, ...]],
        given: list[Row],
        masks: Row = MASKS,
        costs: Costs | None = None,
    ) -> list[Row]:
        seed = f"{self.engine.name} {self.options}"
        # Older releases reject the options that they lack, and can run only the rows without.
        plain = self.engine.axes
        return cover(space, groups, seed=seed, given=given, masks=masks, plain=plain, costs=costs)


def modes_of(engine: type[Engine], models: Mapping[str, ModelTraits]) -> Iterator[Mode]:
    for values in itertools.product(*(engine.axes[name] for name in engine.mode_axes)):
        mode = Mode(engine, dict(zip(engine.mode_axes, values, strict=True)), models)
        if mode.space({}).first() is not None:
            yield mode


def cases_of(engine: type[Engine], models: Mapping[str, ModelTraits], tier: str) -> list[Case]:
    """Each tier holds the one below it. Cases that can share warm ranks stand together."""
    cases = [case for mode in modes_of(engine, models) for case in _cases_of_mode(mode, tier)]
    if tier != "smoke":
        cases += [case for case in engine.pinned if case.model in models]
    unique = _with_each_hang_once({case.id: case for case in cases}.values())
    return sorted(unique, key=lambda case: (engine.preload_for(case), case.world_size))


def _cases_of_mode(mode: Mode, tier: str) -> list[Case]:
    defaults = _defaults_space(mode)
    rows = mode.cover(
        defaults, DEFAULTS_GROUPS, mode.cover(mode.sound(defaults), DEFAULTS_GROUPS, [])
    )
    rows = fewest(rows, SMOKE_AXES, MASKS)
    if tier != "smoke":
        rows = mode.cover(mode.sound(defaults), DEFAULTS_GROUPS, rows, costs=mode.costs)
        rows = _widen(mode, mode.cover(defaults, DEFAULTS_GROUPS, rows, costs=mode.costs), tier)
    plainest = mode.sound(defaults).first() or defaults.first()
    assert plainest is not None
    return [replace(mode.case(plainest), judge="loose"), *map(mode.case, rows)]


def _widen(mode: Mode, defaults: list[Row], tier: str) -> list[Row]:
    """A row that crashes covers nothing. One stays for each known crash, so that a fix shows."""
    pairs = list(itertools.combinations(mode.axes, 2))
    stages: list[tuple[Axes, Sequence[tuple[str, ...]]]] = [({}, pairs)]
    if tier == "nightly":
        triples = itertools.combinations([a for a in mode.axes if a not in PAIRS_ONLY], 3)
        stages += [(NIGHTLY_AXES, pairs), (TRIPLES_AXES, list(triples))]
    rows = [row for row in defaults if not _known_crashes(mode.case(row))]
    for axes, groups in stages:
        rows = mode.cover(mode.sound(mode.space(axes)), groups, rows, costs=mode.costs)
    witnesses = filter(None, map(mode.witness, _crashes(mode.engine.name)))
    return [*defaults, *rows, *witnesses]


@functools.cache
def _crashes(engine: str) -> list[Bug]:
    return [bug for bug in read_ledgers(built_in_files()) if bug.crash and engine in bug.engines]


def _known_crashes(case: Case) -> list[Bug]:
    """Whatever the release, so that the cases are the same under all."""
    return concerning(_crashes(case.engine), case, "gloo")


def _with_each_hang_once(cases: Iterable[Case]) -> Iterator[Case]:
    """A hang takes its whole timeout, so one mode shows it for all."""
    seen: set[str] = set()
    for case in cases:
        hangs = {bug.id for bug in _known_crashes(case) if bug.timeout}
        if not hangs or hangs - seen:
            yield case
        seen |= hangs


def _defaults_space(mode: Mode) -> Space:
    """The engine's default options on two and three ranks, or as near as the mode allows."""
    defaults = {name: values[:1] for name, values in mode.axes.items() if name in mode.engine.axes}
    small = {"accumulate": (1, 2), "seed": (0,)}
    narrowings = [{**defaults, "world_size": (2, 3)}, {**defaults, "world_size": (4,)}, {}]
    spaces = (mode.space({**narrowing, **small}) for narrowing in narrowings)
    return next((space for space in spaces if space.first() is not None), mode.space({}))
