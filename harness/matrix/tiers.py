"""The cases of each tier: covering arrays within each ZeRO stage or sharding mode."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from harness.case import CHECKS, OPTIMIZERS, PRECISIONS, Case, Options, UsageError
from harness.engines.protocol import Engine, refusal_of
from harness.matrix.covering import Axes, Row, Space, cover, fewest
from harness.matrix.ledger import Bug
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
NIGHTLY_AXES: Axes = {"world_size": (2, 3, 4, 1, 8), "seed": tuple(range(8))}
# What each mode runs with its default options. The smoke tier is a few of those rows.
DEFAULTS_GROUPS = [("check", "precision"), ("world_size",), ("accumulate", "precision"), ("clip",)]
SMOKE_AXES = ("check", "precision", "world_size", "accumulate", "clip")
# Their first values run fastest, and are taken wherever no pair asks for another.
COSTLY_AXES = ("model", "check", "world_size", "accumulate")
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
        return Space(
            space.axes,
            lambda row: self.refusal(row) or next(iter(_known_crashes(self.case(row))), None),
        )

    def cover(
        self, space: Space, groups: Sequence[tuple[str, ...]], given: list[Row], masks: Row = MASKS
    ) -> list[Row]:
        seed = f"{self.engine.name} {self.options}"
        # Older releases reject the options that they lack, and can run only the rows without.
        plain = {*self.engine.axes, *(() if groups is DEFAULTS_GROUPS else COSTLY_AXES)}
        return cover(space, groups, seed=seed, given=given, masks=masks, plain=plain)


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
    unique = {case.id: case for case in cases}.values()
    return sorted(unique, key=lambda case: (engine.preload_for(case), case.world_size))


def _cases_of_mode(mode: Mode, tier: str) -> list[Case]:
    defaults = _defaults_space(mode)
    rows = mode.cover(
        defaults, DEFAULTS_GROUPS, mode.cover(mode.sound(defaults), DEFAULTS_GROUPS, [])
    )
    pairs: list[tuple[str, ...]] = list(itertools.combinations(mode.axes, 2))
    if tier == "smoke":
        rows = fewest(rows, SMOKE_AXES, MASKS)
    else:
        rows = _widen(mode, mode.space({}), pairs, rows)
    if tier == "nightly":
        # Triples with the model or the seed would take hours, so those two stay at pairs.
        narrow = [axis for axis in mode.axes if axis not in ("model", "seed")]
        groups = [*pairs, *itertools.combinations(narrow, 3)]
        rows = _widen(mode, mode.space(NIGHTLY_AXES), groups, rows)
    plainest = mode.sound(defaults).first() or defaults.first()
    assert plainest is not None
    return [replace(mode.case(plainest), judge="loose"), *map(mode.case, rows)]


def _widen(mode: Mode, space: Space, groups: list[tuple[str, ...]], rows: list[Row]) -> list[Row]:
    """A row that crashes covers nothing. One stays for each known crash, so that a fix shows."""
    sound_rows = []
    witnesses: dict[str, Row] = {}
    for row in mode.cover(space, groups, rows):
        crashes = _known_crashes(mode.case(row))
        for crash in crashes:
            witnesses.setdefault(crash, row)
        if not crashes:
            sound_rows.append(row)
    if witnesses:
        sound_rows = mode.cover(mode.sound(space), groups, sound_rows)
    # An option that has a meaning only with clipping can meet the others in clipped rows alone.
    masks = {axis: value for axis, value in MASKS.items() if axis != "clip"}
    sound_rows = mode.cover(mode.sound(space), groups, sound_rows, masks)
    every = (*rows, *sound_rows, *witnesses.values())
    return list({tuple(row.values()): row for row in every}.values())


@functools.cache
def _crashes(engine: str) -> list[Bug]:
    return [bug for bug in read_ledgers(built_in_files()) if bug.crash and engine in bug.engines]


def _known_crashes(case: Case) -> list[str]:
    """Whatever the release, so that the cases are the same under all."""
    return [bug.id for bug in _crashes(case.engine) if bug.concerns(case, "gloo")]


def _defaults_space(mode: Mode) -> Space:
    """The engine's default options on two and three ranks, or as near as the mode allows."""
    defaults = {name: values[:1] for name, values in mode.axes.items() if name in mode.engine.axes}
    small = {"accumulate": (1, 2), "seed": (0,)}
    narrowings = [{**defaults, "world_size": (2, 3)}, {**defaults, "world_size": (4,)}, {}]
    spaces = (mode.space({**narrowing, **small}) for narrowing in narrowings)
    return next((space for space in spaces if space.first() is not None), mode.space({}))
