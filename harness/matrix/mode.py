"""One ZeRO stage or sharding mode of one engine, as a space of rows."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from components_to_test import TRIED_SINGLY
from harness.case import (
    CHECKPOINT_FORMS,
    CHECKS,
    OPTIMIZERS,
    PRECISIONS,
    RESUMES,
    Case,
    Options,
    UsageError,
)
from harness.engines.declarations import Declarations, refusal_of
from harness.engines.rules import Condition
from harness.ledger.bugs import SWITCHED_AXES, Bug, concerning
from harness.ledger.files import built_in_files, read_ledgers
from harness.matrix.cheapening import Costs
from harness.matrix.covering import Space, cover
from harness.matrix.goals import Axes, Goal, Row
from harness.workload.finding import is_built_in
from harness.workload.traits import ModelTraits

COMMON_AXES: Axes = {
    "check": tuple(CHECKS),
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
# The checkpoint check's own. They are in no array, and a row without them has the first values.
ROUTE_AXES: Axes = {
    "checkpoint_form": CHECKPOINT_FORMS,
    "resume": RESUMES,
    "resume_world_size": (None, 3, 2),
}
_SETTINGS = (*COMMON_AXES, *ROUTE_AXES, "model_config", "init", "compile", "dropout")
# What a value multiplies a case's time by, fitted to a run of the full tier on two cores.
COSTS: Costs = {
    "check": {name: check.cost for name, check in CHECKS.items()},
    "world_size": {2: 1.0, 3: 1.6, 4: 2.1, 8: 5.0},
    "accumulate": {1: 1.0, 2: 1.3, 4: 1.8},
    "recompute": {False: 1.0, True: 1.15},
}
LARGE_MODEL_ELEMENTS = 1000
LARGE_MODEL_COST = 2.5
# Clipping erases errors of scale, and one rank shards nothing. So a case with either vouches
# only for the pairs that this value is part of.
MASKS = {"clip": 1.0, "world_size": 1}


@functools.cache
def _ledger_of(engine: str) -> list[Bug]:
    """The pinned releases' entries, whatever is installed, so that the cases are always alike."""
    bugs = read_ledgers(built_in_files())
    return [bug for bug in bugs if engine in bug.engines and not bug.other_releases]


def plainest_backend(engine: type[Declarations], case: Case) -> str:
    return "emulated" if engine.needs_gpu(case) else "gloo"


@dataclass(frozen=True)
class Mode:
    engine: type[Declarations]
    options: Options
    models: Mapping[str, ModelTraits]
    left_out: frozenset[str] = frozenset()  # options of the engine that stay at their default
    runs_on: str | None = None  # a backend; then what cannot run there counts as refused

    @functools.cached_property
    def backend(self) -> str:
        """Whose known bugs the arrays avoid."""
        case = Case(model="", engine=self.engine.name, options=self.options)
        return self.runs_on or plainest_backend(self.engine, case)

    def is_large(self, model: str) -> bool:
        return self.models[model].elements > LARGE_MODEL_ELEMENTS

    def groups(self, size: int, without: Collection[str] = ()) -> list[tuple[str, ...]]:
        return list(itertools.combinations([a for a in self.axes if a not in without], size))

    @property
    def costs(self) -> Costs:
        models = {name: LARGE_MODEL_COST if self.is_large(name) else 1.0 for name in self.models}
        return {"model": models, **COSTS}

    @property
    def axes(self) -> Axes:
        own = {name: self.engine.axes[name] for name, _ in self._own_defaults}
        # The first that the mode accepts is the loose judge's, which must not become a user's.
        by_size = sorted(
            self.models.keys() - TRIED_SINGLY,
            key=lambda n: (not is_built_in(n), self.models[n].elements, n),
        )
        return {"model": by_size, **COMMON_AXES, **own}

    @functools.cached_property
    def possible(self) -> Axes:
        """The axes less the values that this mode always refuses, which each search would try."""
        whole = Space(self.axes, self.refusal)
        examples = whole.examples()
        return whole.within(examples).axes if examples else self.axes

    @property
    def bugs(self) -> list[Bug]:
        return _ledger_of(self.engine.name)

    @functools.cached_property
    def crashes(self) -> list[Bug]:
        return [bug for bug in self.bugs if bug.crash]

    @functools.cached_property
    def _own_defaults(self) -> list[tuple[str, Any]]:
        fixed = {*self.options, *self.left_out, *self.engine.tried_singly}
        return [(name, v[0]) for name, v in self.engine.axes.items() if name not in fixed]

    def case(self, row: Row) -> Case:
        changed = {name: row[name] for name, default in self._own_defaults if row[name] != default}
        changed |= {name: row[name] for name in self.engine.tried_singly if name in row}
        common = {name: row[name] for name in _SETTINGS if name in row}
        options = {**self.options, **changed}
        return Case(model=row["model"], engine=self.engine.name, options=options, **common)

    def refusal(self, row: Row, avoided: Sequence[Bug] = ()) -> str | None:
        try:
            case = self.case(row)
            reason = refusal_of(self.engine, case, self.models[row["model"]])
        except UsageError as error:
            return str(error)
        if self.runs_on == "gloo" and self.engine.needs_gpu(case):
            return "it needs a GPU"
        return reason or next((bug.id for bug in concerning(avoided, case, self.backend)), None)

    def space(self, narrowed: Axes) -> Space:
        return Space({**self.possible, **narrowed}, self.refusal)

    def sound(self, space: Space) -> Space:
        """The space without the cases that the built-in ledger knows to crash."""
        return Space(space.axes, functools.partial(self.refusal, avoided=self.crashes))

    def sighted(self, space: Space) -> Space:
        """The sound space, less the cases in which the ledger would excuse any wrong gradient."""
        blinding = [bug for bug in self.bugs if "gradient" in bug.quantities and not bug.situations]
        return Space(space.axes, functools.partial(self.refusal, avoided=self.crashes + blinding))

    def witness(self, bug: Bug, backend: str) -> Row | None:
        """The plainest row that meets this bug and no other crash, and if possible must show it."""
        others = [other for other in self.crashes if other is not bug]

        def refusal(strictly: bool, row: Row) -> str | None:
            if reason := self.refusal(row):
                return reason
            if crashes := concerning(others, self.case(row), backend):
                return crashes[0].id
            meets = bug.must_show if strictly else bug.concerns
            return None if meets(self.case(row), backend) else "it does not meet the bug"

        narrowed = [axes for axes in map(self._axes_within, bug.when) if all(axes.values())]
        spaces = (
            Space(axes, functools.partial(refusal, strictly))
            for strictly, axes in itertools.product((True, False), narrowed)
        )
        return next(filter(None, (space.first() for space in spaces)), None)

    def _axes_within(self, condition: Condition) -> Axes:
        def fits(axis: str, value: Any) -> bool:
            facts = {**self.options, axis: value is not None if axis in SWITCHED_AXES else value}
            if axis == "model":
                facts |= vars(self.models[value])
            return all(facts[key] in condition[key] for key in facts.keys() & condition.keys())

        axes = {**self.possible, **{a: v for a, v in ROUTE_AXES.items() if a in condition}}
        if len(axes) > len(self.possible):
            axes["check"] = ("checkpoint",)
        return {axis: [v for v in values if fits(axis, v)] for axis, values in axes.items()}

    def cover(
        self,
        space: Space,
        groups: Sequence[tuple[str, ...]],
        given: list[Row],
        masks: Row = MASKS,
        costs: Costs | None = None,
        left_out: Collection[Goal] = (),
    ) -> list[Row]:
        seed = f"{self.engine.name} {self.options}"
        # Older releases reject the options that they lack, and can run only the rows without.
        plain = self.engine.axes
        return cover(
            space,
            groups,
            seed=seed,
            given=given,
            masks=masks,
            plain=plain,
            costs=costs,
            left_out=left_out,
        )


def modes_of(engine: type[Declarations], models: Mapping[str, ModelTraits]) -> Iterator[Mode]:
    for values in itertools.product(*(engine.axes[name] for name in engine.mode_axes)):
        mode = Mode(engine, dict(zip(engine.mode_axes, values, strict=True)), models)
        if mode.space({}).first() is not None:
            yield mode


def families_of(modes: Sequence[Mode]) -> Iterator[list[Mode]]:
    """The modes that run on a CPU, and those that do not, each without the others' options.

    Each family is covered apart, so that a run on CPU ranks misses no pair that it could run.
    """
    for backend in dict.fromkeys(mode.backend for mode in modes):
        own = [mode for mode in modes if mode.backend == backend]
        others = frozenset(_varied(modes) - _varied(own)) if len(own) < len(modes) else frozenset()
        yield [replace(mode, left_out=others) for mode in own] if others else own


def _varied(modes: Sequence[Mode]) -> set[str]:
    return {
        axis
        for mode in modes
        for axis, values in mode.possible.items()
        if axis in mode.engine.axes and len(values) > 1
    }
