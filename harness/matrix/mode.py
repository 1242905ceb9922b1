"""A mode is one ZeRO stage or sharding strategy of one engine, seen as a space of rows.

The modes of an engine run different code, so the matrix covers each of them apart. `Mode` knows
which axes there are, turns a row into a `Case`, and says why a row cannot run.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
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
from harness.engines.rules import Condition, any_holds
from harness.ledger.bugs import Bug, concerning
from harness.ledger.files import built_in_files, read_ledgers
from harness.matrix.cheapening import Costs
from harness.matrix.goals import Group
from harness.matrix.space import Axes, Row, Space
from harness.workload.finding import is_built_in
from harness.workload.traits import ModelTraits

# The axes of every mode, beside the model and the engine's options. The default comes first.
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
# How the checkpoint check saves and resumes. A row may leave these out, and then has the defaults.
ROUTE_AXES: Axes = {
    "checkpoint_form": CHECKPOINT_FORMS,
    "resume": RESUMES,
    "resume_world_size": (None, 3, 2),
}
_CASE_FIELDS = ("model", *COMMON_AXES, *ROUTE_AXES, "model_config", "init", "compile", "dropout")
# What a value multiplies a case's time by, fitted to a run of the full tier on two cores.
COSTS: Costs = {
    "check": {name: check.cost for name, check in CHECKS.items()},
    "world_size": {2: 1.0, 3: 1.6, 4: 2.1, 8: 5.0},
    "accumulate": {1: 1.0, 2: 1.3, 4: 1.8},
    "recompute": {False: 1.0, True: 1.15},
}
LARGE_MODEL_ELEMENTS = 1000
LARGE_MODEL_COST = 2.5
# Clipping erases errors of scale, and one rank shards nothing. So a case with either value counts
# only for the pairs that this value is part of.
MASKS = {"clip": 1.0, "world_size": 1}


class Avoid(Enum):
    """Which known bugs a search stays clear of. Each level includes the one before it."""

    NOTHING = auto()
    CRASHES = auto()
    WRONG_GRADIENTS = auto()  # the bugs that spoil the gradient in ordinary steps
    ALL_BUGS = auto()


@functools.cache
def _built_in_bugs() -> list[Bug]:
    """Those of the pinned releases, whatever is installed, so that a tier is always the same."""
    return [bug for bug in read_ledgers(built_in_files()) if not bug.other_releases]


def plainest_backend(engine: type[Declarations], case: Case) -> str:
    return "emulated" if engine.needs_gpu(case) else "gloo"


@dataclass(frozen=True)
class Mode:
    engine: type[Declarations]
    options: Options  # the values of the engine's options that make this mode
    models: Mapping[str, ModelTraits]
    left_out: frozenset[str] = frozenset()  # options of the engine that stay at their default
    runs_on: str | None = None  # if a backend is given, what cannot run there counts as refused

    @functools.cached_property
    def backend(self) -> str:
        """The backend whose known bugs are avoided."""
        case = Case(model="", engine=self.engine.name, options=self.options)
        return self.runs_on or plainest_backend(self.engine, case)

    @functools.cached_property
    def axes(self) -> Axes:
        # The first model is the default. Built-in ones lead, so that it never becomes a user's.
        models = sorted(
            self.models.keys() - TRIED_SINGLY,
            key=lambda name: (not is_built_in(name), self.models[name].elements, name),
        )
        options = {name: self.engine.axes[name] for name in self._free_options}
        return {"model": models, **COMMON_AXES, **options}

    @functools.cached_property
    def _free_options(self) -> dict[str, Any]:
        """The engine's options that vary within this mode, each with its default."""
        fixed = {*self.options, *self.left_out, *self.engine.tried_singly}
        return {name: values[0] for name, values in self.engine.axes.items() if name not in fixed}

    @functools.cached_property
    def possible(self) -> Axes:
        """The axes without the values that this mode always refuses, which would slow searches."""
        # A search takes long to give up, so the values that a rule plainly forbids go first.
        axes = dict(self.axes)
        for name in self._free_options:
            default, *others = axes[name]
            axes[name] = [default, *(v for v in others if not self._is_ruled_out(name, v))]
        space = Space(axes, self.refusal)
        examples = space.examples()
        return space.within(examples).axes if examples else axes

    def _is_ruled_out(self, option: str, value: Any) -> bool:
        """Says whether a rule refuses this value of an option, whatever the rest of the row is."""
        known = {**self.options, option: value}

        def may_hold(condition: Condition) -> bool:
            return all(known[key] in values for key, values in condition.items() if key in known)

        for rule in self.engine.rules:
            applies = rule.option in (None, option) and any_holds(rule.when, known)
            if applies and not any(map(may_hold, rule.unless)):
                return True
        return False

    def groups(self, size: int, without: Collection[str] = ()) -> list[Group]:
        axes = [axis for axis in self.axes if axis not in without]
        return list(itertools.combinations(axes, size))

    def is_large(self, model: str) -> bool:
        return self.models[model].elements > LARGE_MODEL_ELEMENTS

    @property
    def costs(self) -> Costs:
        models = {name: LARGE_MODEL_COST if self.is_large(name) else 1.0 for name in self.models}
        return {"model": models, **COSTS}

    @functools.cached_property
    def bugs(self) -> list[Bug]:
        return [bug for bug in _built_in_bugs() if self.engine.name in bug.engines]

    @functools.cached_property
    def crashes(self) -> list[Bug]:
        return [bug for bug in self.bugs if bug.crash]

    @functools.cached_property
    def _gradient_bugs(self) -> list[Bug]:
        return [bug for bug in self.bugs if "gradient" in bug.quantities and not bug.situations]

    def case(self, row: Row) -> Case:
        options = dict(self.options)
        for name, default in self._free_options.items():
            if row[name] != default:
                options[name] = row[name]
        for name in self.engine.tried_singly:
            if name in row:
                options[name] = row[name]
        fields = {name: row[name] for name in _CASE_FIELDS if name in row}
        return Case(engine=self.engine.name, options=options, **fields)

    def space(self, narrowed: Axes | None = None, avoid: Avoid = Avoid.NOTHING) -> Space:
        """Returns the mode's rows. The axes in `narrowed` have the values that it gives them."""
        axes = {**self.possible, **(narrowed or {})}
        return Space(axes, lambda row: self.refusal(row, avoid))

    def refusal(self, row: Row, avoid: Avoid = Avoid.NOTHING) -> str | None:
        """Returns why the row cannot run, or else the id of a bug to avoid that it meets."""
        # The searches ask about the same rows again and again, and that is most of their time.
        key = tuple(map(row.get, self._row_keys))
        known = self._examined.get(key)
        if known is None:
            known = self._examined[key] = self._examine(row)
        refusal, crash = known
        if refusal or avoid is Avoid.NOTHING:
            return refusal
        if crash or avoid is Avoid.CRASHES:
            return crash
        bugs = self._gradient_bugs if avoid is Avoid.WRONG_GRADIENTS else self.bugs
        return self._first_met(bugs, self.case(row))

    @functools.cached_property
    def _row_keys(self) -> tuple[str, ...]:
        return (*_CASE_FIELDS, *self._free_options, *self.engine.tried_singly)

    @functools.cached_property
    def _examined(self) -> dict[tuple[Any, ...], tuple[str | None, str | None]]:
        return {}

    def _examine(self, row: Row) -> tuple[str | None, str | None]:
        """Returns why the row is refused and which known crash it meets. Either may be None."""
        try:
            case = self.case(row)
            refusal = refusal_of(self.engine, case, self.models[case.model])
        except UsageError as error:
            return str(error), None
        if self.runs_on == "gloo" and self.engine.needs_gpu(case):
            return "it needs a GPU", None
        if refusal:
            return refusal, None
        return None, self._first_met(self.crashes, case)

    def _first_met(self, bugs: Sequence[Bug], case: Case) -> str | None:
        met = concerning(bugs, case, self.backend)
        return met[0].id if met else None


def modes_of(engine: type[Declarations], models: Mapping[str, ModelTraits]) -> Iterator[Mode]:
    """Yields each combination of the engine's `mode_axes` under which something can run."""
    for values in itertools.product(*(engine.axes[name] for name in engine.mode_axes)):
        mode = Mode(engine, dict(zip(engine.mode_axes, values, strict=True)), models)
        if mode.space().plainest() is not None:
            yield mode


def families_of(modes: Sequence[Mode]) -> Iterator[list[Mode]]:
    """Splits an engine's modes into those that run on a CPU and those that need a GPU.

    Some work is shared out among the modes of a family. The families are kept apart, each without
    the options that only the other varies, so that a run on CPUs misses nothing that it could run.
    """
    for backend in dict.fromkeys(mode.backend for mode in modes):
        family = [mode for mode in modes if mode.backend == backend]
        foreign_options = frozenset(_varied_options(modes) - _varied_options(family))
        if foreign_options:
            family = [replace(mode, left_out=foreign_options) for mode in family]
        yield family


def _varied_options(modes: Sequence[Mode]) -> set[str]:
    return {
        axis
        for mode in modes
        for axis, values in mode.possible.items()
        if axis in mode.engine.axes and len(values) > 1
    }
