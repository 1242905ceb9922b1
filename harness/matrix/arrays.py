"""The covering arrays of each tier, which make up most of its cases.

Each mode has one array. It starts with the smoke tier's few rows, and each larger tier adds rows
for what is not yet covered. Three kinds of row cover less than they seem to: one that is known to
crash covers nothing, one that cannot run on a backend covers nothing there, and one whose
gradient a known bug spoils could hide a second error in it. The pairs of such rows are repeated
in other rows.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from harness.case import spell
from harness.matrix.covering import AddedRow, cover, fewest
from harness.matrix.goals import Goal, Group, goals_of
from harness.matrix.mode import COMMON_AXES, MASKS, Avoid, Mode
from harness.matrix.reasons import ChosenCase, Purpose, Reason
from harness.matrix.routes import RouteAssigner
from harness.matrix.space import Axes, Row, Space
from harness.workload.finding import is_built_in

# What each mode runs with the engine's default options. The smoke tier is a few of those rows.
DEFAULTS_GROUPS = [("check", "precision"), ("world_size",), ("accumulate", "precision"), ("clip",)]
SMOKE_AXES = ("check", "precision", "world_size", "accumulate", "clip")
# These multiply the time of the built-in transformers, which is most of a tier's.
SLOW_AXES = ("world_size", "accumulate", "no_sync", "clip")
NIGHTLY_AXES: Axes = {"world_size": (2, 3, 4, 1, 8), "seed": tuple(range(6))}
# Triples with the model, the seed, one rank or eight would take hours, so those stay at pairs.
PAIRS_ONLY = ("model", "seed")
TRIPLES_AXES: Axes = {**NIGHTLY_AXES, "world_size": (2, 3, 4)}

_WITH_DEFAULTS = Reason(Purpose.DEFAULTS, "with the engine's default options, it covers")
_COMBINATIONS = Reason(Purpose.COMBINATIONS, "it covers")
_CLEAN_GRADIENT = Reason(Purpose.REPEAT, "with no known bug in the gradient, it covers")


class Array:
    """One mode's rows, and the reason for each."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.rows: list[Row] = []
        self.reasons: list[Reason] = []

    def add(self, row: Row, reason: Reason) -> None:
        self.rows.append(row)
        self.reasons.append(reason)

    def rows_avoiding(self, avoid: Avoid) -> list[Row]:
        return [row for row in self.rows if not self.mode.refusal(row, avoid)]

    def cover(
        self,
        space: Space,
        groups: Sequence[Group],
        *,
        given: Sequence[Row],
        reason: Reason,
        left_out: Collection[Goal] = (),
    ) -> None:
        """Adds rows for the goals that `given` lacks. Each row's goals complete its reason."""
        added = _cover(self.mode, space, groups, given=given, left_out=left_out, save_time=True)
        for row, new_goals in added:
            detail = f"{reason.detail} {_describe(new_goals, self.mode)}"
            self.add(row, Reason(reason.purpose, detail))

    def cases(self) -> list[ChosenCase]:
        return [
            ChosenCase(self.mode.case(row), reason)
            for row, reason in zip(self.rows, self.reasons, strict=True)
        ]


class FamilyArrays:
    """The arrays of one family of modes. Grow them in the order of the tiers."""

    def __init__(self, modes: Sequence[Mode]) -> None:
        self._arrays = [_smoke_array(mode) for mode in modes]
        self._routes = RouteAssigner()

    def smoke_cases(self) -> list[ChosenCase]:
        first = self._arrays[0].mode
        variants = [replace(first, options=options) for options in first.engine.smoke_variants]
        variant_arrays = [_smoke_array(mode) for mode in variants if mode.backend == first.backend]
        cases = []
        for array in self._arrays + variant_arrays:
            cases.append(_loose_case(array.mode))
            cases += array.cases()
        return cases

    def grow_to_full(self) -> list[ChosenCase]:
        """Covers every pair in every mode, and returns the new cases."""
        old_sizes = [len(array.rows) for array in self._arrays]
        for position, array in enumerate(self._arrays):
            mode = array.mode
            for space in _defaults_spaces(mode):
                array.cover(space, DEFAULTS_GROUPS, given=array.rows, reason=_WITH_DEFAULTS)
            # The slow pairs are dealt out among the modes, like cards.
            slow_pairs = _slow_pairs(mode)
            dealt_to_this_mode = slow_pairs[position :: len(self._arrays)]
            array.cover(
                mode.space(avoid=Avoid.CRASHES),
                mode.groups(2),
                given=array.rows_avoiding(Avoid.CRASHES),
                reason=_COMBINATIONS,
                left_out=set(slow_pairs) - set(dealt_to_this_mode),
            )
        # A mode may refuse a slow pair that it was dealt, and then another takes it.
        self._cover_in_some_mode({}, _pairs_with_the_model)
        self._repeat_for_each_backend()
        cases = self._new_cases(old_sizes, thorough_routes=False)
        for array in self._arrays:
            cases += _repeats_with_a_clean_gradient(array)
        return cases

    def grow_to_nightly(self) -> list[ChosenCase]:
        """Adds the slow pairs, eight ranks, more seeds and triples, and returns the new cases."""
        old_sizes = [len(array.rows) for array in self._arrays]
        for array in self._arrays:
            mode = array.mode
            array.cover(
                mode.space(avoid=Avoid.CRASHES),
                mode.groups(2),
                given=array.rows_avoiding(Avoid.CRASHES),
                reason=_COMBINATIONS,
            )
            array.cover(
                mode.space(NIGHTLY_AXES, avoid=Avoid.CRASHES),
                mode.groups(2, without=["model"]),
                given=array.rows_avoiding(Avoid.CRASHES),
                reason=_COMBINATIONS,
            )
            array.cover(
                mode.space(TRIPLES_AXES, avoid=Avoid.WRONG_GRADIENTS),
                mode.groups(2, without=PAIRS_ONLY),
                given=array.rows_avoiding(Avoid.WRONG_GRADIENTS),
                reason=_CLEAN_GRADIENT,
            )
        self._cover_in_some_mode(NIGHTLY_AXES, _pairs_with_the_model)
        # A triple that includes the choice of mode is a pair within that mode, so it is covered.
        self._cover_in_some_mode(TRIPLES_AXES, lambda mode: mode.groups(3, without=PAIRS_ONLY))
        self._repeat_for_each_backend()
        return self._new_cases(old_sizes, thorough_routes=True)

    def _cover_in_some_mode(self, axes: Axes, groups_of: Callable[[Mode], list[Group]]) -> None:
        for array in self._arrays:
            given = [row for other in self._arrays for row in other.rows_avoiding(Avoid.CRASHES)]
            space = array.mode.space(axes, avoid=Avoid.CRASHES)
            array.cover(space, groups_of(array.mode), given=given, reason=_COMBINATIONS)

    def _repeat_for_each_backend(self) -> None:
        """Covers again the pairs of rows that need a GPU, or that crash only on one."""
        for array in self._arrays:
            if array.mode.backend == "gloo":
                _repeat_for_backend(array, "gloo")
                _repeat_for_backend(array, "emulated")

    def _new_cases(self, old_sizes: Sequence[int], *, thorough_routes: bool) -> list[ChosenCase]:
        """Routes go into the cases only, so that they cannot change how the arrays grow."""
        cases = []
        for array, old_size in zip(self._arrays, old_sizes, strict=True):
            mode = array.mode
            routed = self._routes.assign(mode, array.rows[old_size:], thorough=thorough_routes)
            for row, reason in zip(routed, array.reasons[old_size:], strict=True):
                cases.append(ChosenCase(mode.case(row), reason))
            cases += self._routes.cases_for_the_rest(mode, array.rows)
        return cases


def _cover(
    mode: Mode,
    space: Space,
    groups: Sequence[Group],
    *,
    given: Sequence[Row],
    save_time: bool,
    left_out: Collection[Goal] = (),
) -> list[AddedRow]:
    return cover(
        space,
        groups,
        seed=f"{mode.engine.name} {mode.options}",
        masks=MASKS,
        given=given,
        # An older release rejects an option that it lacks, and can run only the rows without it.
        prefer_default=mode.engine.axes,
        costs=mode.costs if save_time else None,
        left_out=left_out,
    )


def _describe(goals: Collection[Goal], mode: Mode) -> str:
    """Names the goal that is farthest from the defaults, and counts the others."""
    if not goals:
        return "the only setting that there is"

    def rank(goal: Goal) -> tuple[int, str]:
        at_default = [axis for axis, value in goal if value == mode.axes[axis][0]]
        return len(at_default), " with ".join(sorted(f"{a}={spell(value)}" for a, value in goal))

    _, example = min(map(rank, goals))
    return example if len(goals) == 1 else f"{example}, and {len(goals) - 1} more"


def _defaults_spaces(mode: Mode) -> list[Space]:
    """Returns the engine's default options on few ranks, or as near to that as the mode allows.

    The first space is clear of known bugs. The later ones reach what that leaves out.
    """
    defaults = {name: values[:1] for name, values in mode.axes.items() if name in mode.engine.axes}
    small: Axes = {"accumulate": (1, 2), "seed": (0,)}
    candidates: list[Axes] = [
        {**small, **defaults, "world_size": (2, 3)},
        {**small, **defaults, "world_size": (4,)},
        small,
    ]
    narrowed = next((axes for axes in candidates if mode.space(axes).plainest()), None)
    levels = (Avoid.WRONG_GRADIENTS, Avoid.CRASHES, Avoid.NOTHING)
    return [mode.space(narrowed, avoid=avoid) for avoid in levels]


def _smoke_array(mode: Mode) -> Array:
    spaces = _defaults_spaces(mode)
    rows: list[Row] = []
    for space in spaces:
        added = _cover(mode, space, DEFAULTS_GROUPS, given=rows, save_time=False)
        rows += [row for row, _ in added]

    # Only an overflow in fp16 makes the loss scale back off and grow again, so that pair stays.
    marked = [
        row | {"loss_scaling": row["check"] == "overflow" and row["precision"] == "fp16"}
        for row in rows
    ]
    kept = fewest(marked, (*SMOKE_AXES, "loss_scaling"), MASKS)
    array = Array(mode)
    detail = "one of a few that give this mode each check, each precision, accumulation, clipping"
    for row, marked_row in zip(rows, marked, strict=True):
        if marked_row in kept:
            array.add(row, Reason(Purpose.DEFAULTS, f"{detail} and two and three ranks"))

    for row in _rows_of_users_models(mode, [*spaces, mode.space(avoid=Avoid.CRASHES)]):
        array.add(row, Reason(Purpose.DEFAULTS, "the plainest case of your model in this mode"))
    return array


def _rows_of_users_models(mode: Mode, spaces: Sequence[Space]) -> Iterator[Row]:
    """The smoke rows draw their models, and might leave out the very one that a user added."""
    for name in mode.models:
        if is_built_in(name):
            continue
        for space in spaces:
            if row := Space({**space.axes, "model": [name]}, space.refusal).plainest():
                yield row
                break


def _loose_case(mode: Mode) -> ChosenCase:
    row = next(filter(None, (space.plainest() for space in _defaults_spaces(mode))))
    reason = Reason(Purpose.DEFAULTS, "the plainest case of this mode, under the loose judge")
    return ChosenCase(replace(mode.case(row), judge="loose"), reason)


def _slow_pairs(mode: Mode) -> list[Goal]:
    """Lists the pairs that the full tier runs once for each family, and not in each mode."""
    models = [str(name) for name in mode.axes["model"]]
    large_models = [name for name in models if mode.is_large(name) and is_built_in(name)]
    settings = [(axis, value) for axis in SLOW_AXES for value in COMMON_AXES[axis][1:]]
    return [frozenset({("model", name), setting}) for name in large_models for setting in settings]


def _pairs_with_the_model(mode: Mode) -> list[Group]:
    return [pair for pair in mode.groups(2) if "model" in pair]


def _repeat_for_backend(array: Array, backend: str) -> None:
    mode = replace(array.mode, runs_on=backend)
    running = [row for row in array.rows if not mode.refusal(row, Avoid.CRASHES)]
    lost = [row for row in array.rows_avoiding(Avoid.CRASHES) if row not in running]
    if not lost:
        return
    pairs = mode.groups(2)
    lost_pairs = {frozenset((axis, row[axis]) for axis in pair) for row in lost for pair in pairs}
    space = mode.space(avoid=Avoid.CRASHES)
    array.cover(
        space,
        pairs,
        given=running,
        reason=Reason(Purpose.REPEAT, f"for the {backend} backend, it covers"),
        left_out=set(goals_of(space.axes, pairs)) - lost_pairs,
    )


def _repeats_with_a_clean_gradient(array: Array) -> list[ChosenCase]:
    """Covers again the pairs that lie only in rows whose gradient a known bug spoils."""
    mode = array.mode
    clean_rows = array.rows_avoiding(Avoid.WRONG_GRADIENTS)
    repeats = Array(mode)
    if len(clean_rows) < len(array.rows_avoiding(Avoid.CRASHES)):
        repeats.cover(
            mode.space(avoid=Avoid.WRONG_GRADIENTS),
            mode.groups(2, without=PAIRS_ONLY),
            given=clean_rows,
            reason=_CLEAN_GRADIENT,
        )
    return repeats.cases()
