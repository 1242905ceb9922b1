"""Deterministic covering arrays, under constraints that are known only through a predicate.

The libraries for this take constraints as formulas or over partial rows, and cannot say that
one value hides the others in its row.
"""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from harness.matrix.cheapening import Costs, cheapen
from harness.matrix.goals import Axes, Goal, Goals, Row, Setting, goals_of

# How many different refusals one search works through before it calls its goal impossible.
REFUSALS_FOLLOWED = 24
# How many random rows are tried before a space is called empty.
ROWS_DRAWN = 200


class Space:
    """The rows that `refusal` accepts. It returns a reason, or None."""

    def __init__(self, axes: Axes, refusal: Callable[[Row], str | None]) -> None:
        self.axes = axes
        self.refusal = refusal

    def nearest(self, row: Row, fixed: Mapping[str, Any]) -> Row | None:
        """An accepted row with the fixed values, and otherwise much like `row`.

        A change that brings another refusal has got past the last one, and is followed up.
        """
        start = row | dict(fixed)
        reason = self.refusal(start)
        if reason is None:
            return start
        queue, reasons = [start], {reason}
        for current in itertools.islice(queue, REFUSALS_FOLLOWED):
            for axis, values in self.axes.items():
                for value in () if axis in fixed else values:
                    if value == current[axis]:
                        continue
                    changed = current | {axis: value}
                    reason = self.refusal(changed)
                    if reason is None:
                        return changed
                    if reason not in reasons:
                        reasons.add(reason)
                        queue.append(changed)
        return None

    def without(self, values: Row) -> "Space":
        """This space less one value of some axes. An axis keeps a value that is its only one."""
        fewer = {
            axis: [other for other in self.axes[axis] if other != value] or self.axes[axis]
            for axis, value in values.items()
        }
        return Space({**self.axes, **fewer}, self.refusal)

    def examples(self) -> dict[Setting, Row]:
        """An accepted row for each value that has one."""
        base = self.first()
        return {
            (axis, value): row
            for axis, values in self.axes.items()
            for value in values
            if base is not None and (row := self.nearest(base, {axis: value})) is not None
        }

    def within(self, settings: Collection[Setting]) -> "Space":
        axes = {a: [v for v in values if (a, v) in settings] for a, values in self.axes.items()}
        return Space(axes, self.refusal)

    def clamp(self, row: Row) -> Row:
        return {axis: v if v in self.axes[axis] else self.axes[axis][0] for axis, v in row.items()}

    @property
    def defaults(self) -> Row:
        return {axis: values[0] for axis, values in self.axes.items()}

    def first(self) -> Row | None:
        """The accepted row nearest to the first value of every axis."""
        if (row := self.nearest(self.defaults, {})) is not None:
            return row
        # One reason for two conditions hides that a change has got past the first.
        draw = random.Random(0)
        rows = ({a: draw.choice(v) for a, v in self.axes.items()} for _ in range(ROWS_DRAWN))
        row = next(itertools.filterfalse(self.refusal, rows), None)
        for axis, value in self.defaults.items():
            if row is not None and self.refusal(row | {axis: value}) is None:
                row[axis] = value
        return row


def cover(
    space: Space,
    groups: Iterable[tuple[str, ...]],
    *,
    seed: str,
    given: Sequence[Row] = (),
    masks: Row,
    plain: Collection[str] = (),
    costs: Costs | None = None,
    left_out: Collection[Goal] = (),
) -> list[Row]:
    """Rows, after those given, that hold every accepted combination of each group of axes.

    A row with one of the values in `masks` counts only for the combinations with that value, and
    for those that exist only with it. Where its value is free, a `plain` axis takes its first,
    and any other axis a random one of its cheapest. No row is made for the goals in `left_out`.
    """
    base = space.first()
    if base is None:
        return list(given)
    search = _Search(space, random.Random(seed), plain, costs or {})
    wanted = search.in_order([g for g in goals_of(search.space.axes, groups) if g not in left_out])
    goals = Goals(wanted, masks)
    for row in given:
        goals.discard(goals.shown_by(row))
    owed = Goals(filter(goals.__contains__, wanted), masks)

    rows = [] if given or wanted else [base]
    for goal in wanted:  # which grows on the way
        if goal not in goals:
            continue
        found = search.find(goal, masks)
        if found is None:
            goals.discard(goals.containing(goal))
        elif needed := (found.items() & masks.items()) - goal:
            goals.discard([goal])
            if not any(goal | needed <= row.items() for row in given):
                wanted.append(goal | needed)
                goals.add(goal | needed)
                owed.add(goal | needed)
        else:
            rows.append(search.improve(found, goal, masks, goals))
            goals.discard(goals.shown_by(rows[-1]))
    if costs and wanted:
        cheaper = {a: {v: f for v, f in costs[a].items() if v in space.axes[a]} for a in costs}
        rows = cheapen(rows, owed, cheaper, space.refusal)
    return [*given, *rows]


class _Search:
    """Finds rows for goals, from an example of each value that the space accepts."""

    def __init__(
        self, space: Space, draw: random.Random, plain: Collection[str], costs: Costs
    ) -> None:
        self._draw, self._plain, self._costs = draw, plain, costs
        self._examples = space.examples()
        self.space = space.within(self._examples)

    def in_order(self, goals: list[Goal]) -> list[Goal]:
        """Pairs before triples, and those of the widest axes first: the rest fit in beside."""
        sizes = {axis: len(values) for axis, values in self.space.axes.items()}
        self._draw.shuffle(goals)
        return sorted(goals, key=lambda goal: (len(goal), -math.prod(sizes[a] for a, _ in goal)))

    def find(self, goal: Goal, masks: Row) -> Row | None:
        """A row with the goal's values, and with no masking value that it can do without."""
        fixed = dict(sorted(goal, key=itemgetter(0)))
        free_masks = {axis: value for axis, value in masks.items() if axis not in fixed}
        found = self._find_in(self.space, fixed)
        for axis, value in free_masks.items():
            if found is not None and found[axis] == value:
                avoided = {a: v for a, v in free_masks.items() if a == axis or found[a] != v}
                found = self._find_in(self.space.without(avoided), fixed) or found
        return found

    def _find_in(self, space: Space, fixed: Row) -> Row | None:
        starts = (space.clamp(self._examples[setting]) | fixed for setting in fixed.items())
        unique = {tuple(start.values()): start for start in starts}.values()
        return next(filter(None, (space.nearest(start, fixed) for start in unique)), None)

    def improve(self, row: Row, goal: Goal, masks: Row, goals: Goals) -> Row:
        """Gives each free axis in turn the accepted value that covers most, twice over."""
        fixed = dict(goal)
        axes = self.space.without(masks).axes
        free = [axis for axis, values in axes.items() if axis not in fixed and len(values) > 1]
        for axis in self._draw.sample(free, len(free)) * 2:
            candidates = [row | {axis: value} for value in axes[axis]]
            if axis not in self._plain:
                self._draw.shuffle(candidates)
            factors = self._costs.get(axis, {})
            candidates.sort(key=lambda c: (-len(goals.shown_by(c, axis)), factors.get(c[axis], 1)))
            row = next(c for c in candidates if c == row or self.space.refusal(c) is None)
        return row


def fewest(rows: Sequence[Row], axes: Sequence[str], masks: Row) -> list[Row]:
    """The first of the smallest subsets of `rows` that show each of their values on these axes."""

    def shown(subset: Iterable[Row]) -> set[tuple[str, Any]]:
        return {
            (axis, row[axis])
            for row in subset
            for axis in [a for a in masks if row[a] == masks[a]] or axes
        }

    wanted = shown(rows)
    sizes = range(len(rows) + 1)
    subsets = itertools.chain.from_iterable(itertools.combinations(rows, size) for size in sizes)
    return list(next(subset for subset in subsets if shown(subset) == wanted))
