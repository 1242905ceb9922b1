"""Builds covering arrays: a few rows that together hold every pair, or triple, of values.

The construction is greedy. It takes a goal that is still open, finds an accepted row with the
goal's values, and sets the row's other axes so as to cover as many open goals as it can. It
repeats that until each goal is covered or has proved impossible. Ties are broken by a seeded
generator, so the same input always gives the same rows.

The libraries for this take constraints as formulas or over partial rows, and have no masks.
"""

import itertools
import math
import random
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from harness.matrix.cheapening import Costs, cheapen
from harness.matrix.goals import Goal, Goals, Group, goals_of
from harness.matrix.space import Row, Setting, Space


class AddedRow(NamedTuple):
    row: Row
    new_goals: set[Goal]  # those that no earlier row covers


def cover(
    space: Space,
    groups: Iterable[Group],
    *,
    seed: str,
    masks: Row,
    given: Sequence[Row] = (),
    prefer_default: Collection[str] = (),
    costs: Costs | None = None,
    left_out: Collection[Goal] = (),
) -> list[AddedRow]:
    """Returns the rows to add to `given` so that every accepted goal of `groups` is covered.

    Where several values of an axis would cover equally much, an axis in `prefer_default` takes
    the first, and any other takes a random one of the cheapest. With `costs`, the finished array
    is also rearranged to save time. No row is made for the goals in `left_out`.
    """
    base = space.plainest()
    if base is None:
        return []
    builder = _RowBuilder(
        space, rng=random.Random(seed), masks=masks, prefer_default=prefer_default, costs=costs
    )
    queue = builder.in_order(
        [goal for goal in goals_of(builder.space.axes, groups) if goal not in left_out]
    )
    if not queue:
        return [] if given else [AddedRow(base, set())]

    open_goals = Goals(queue, masks)
    for row in given:
        open_goals.discard(open_goals.covered_by(row))
    # `open_goals` shrinks as rows are added, and this keeps what those rows have to cover.
    required = Goals([goal for goal in queue if goal in open_goals], masks)

    rows = []
    for goal in queue:
        if goal not in open_goals:
            continue
        found = builder.find(goal)
        if found is None:
            open_goals.discard(open_goals.containing(goal))
        elif unavoidable_masks := (found.items() & masks.items()) - goal:
            # These values exist only under a mask, so the goal becomes: them and the mask.
            open_goals.discard([goal])
            masked_goal = goal | unavoidable_masks
            if not any(masked_goal <= row.items() for row in given):
                queue.append(masked_goal)
                open_goals.add(masked_goal)
                required.add(masked_goal)
        else:
            row = builder.fill(found, goal, open_goals)
            rows.append(row)
            open_goals.discard(open_goals.covered_by(row))
    if costs:
        rows = cheapen(rows, goals=required, costs=costs, space=space)

    added = []
    for row in rows:
        new_goals = required.covered_by(row)
        required.discard(new_goals)
        added.append(AddedRow(row, new_goals))
    return added


class _RowBuilder:
    """Makes a row for a goal, starting from an accepted example of each of the goal's values."""

    def __init__(
        self,
        space: Space,
        *,
        rng: random.Random,
        masks: Row,
        prefer_default: Collection[str],
        costs: Costs | None,
    ) -> None:
        self._rng = rng
        self._masks = masks
        self._prefer_default = prefer_default
        self._costs = costs or {}
        self._examples = space.examples()
        self.space = space.within(self._examples)

    def in_order(self, goals: list[Goal]) -> list[Goal]:
        """Puts pairs before triples, and the widest axes first, since the rest fit in beside."""
        widths = {axis: len(values) for axis, values in self.space.axes.items()}
        self._rng.shuffle(goals)
        return sorted(
            goals, key=lambda goal: (len(goal), -math.prod(widths[axis] for axis, _ in goal))
        )

    def find(self, goal: Goal) -> Row | None:
        """Finds an accepted row with the goal's values, and with no mask that it can do without."""
        fixed = dict(sorted(goal, key=itemgetter(0)))
        found = self._find_in(self.space, fixed)
        if found is None:
            return None
        free_masks = {axis: value for axis, value in self._masks.items() if axis not in fixed}
        for axis, value in free_masks.items():
            if found[axis] == value:
                # Try to lose this mask without gaining another.
                absent = {name: mask for name, mask in free_masks.items() if found[name] != mask}
                unmasked = self.space.without(absent | {axis: value})
                found = self._find_in(unmasked, fixed) or found
        return found

    def _find_in(self, space: Space, fixed: Row) -> Row | None:
        tried = []
        for setting in fixed.items():
            start = space.clamp(self._examples[setting]) | fixed
            if start not in tried:
                tried.append(start)
                if row := space.nearest(start, fixed):
                    return row
        return None

    def fill(self, row: Row, goal: Goal, open_goals: Goals) -> Row:
        """Gives each axis outside the goal the accepted value that covers most open goals."""
        fixed = dict(goal)
        axes = self.space.without(self._masks).axes
        free_axes = [axis for axis, values in axes.items() if axis not in fixed and len(values) > 1]
        order = self._rng.sample(free_axes, len(free_axes))
        # In the second pass, each choice sees what the first pass gave to the later axes.
        for axis in order + order:
            candidates = [row | {axis: value} for value in axes[axis]]
            if axis not in self._prefer_default:
                self._rng.shuffle(candidates)
            factors = self._costs.get(axis, {})
            candidates.sort(
                key=lambda candidate: (
                    -len(open_goals.covered_by(candidate, axis)),
                    factors.get(candidate[axis], 1.0),
                )
            )
            for candidate in candidates:
                if candidate == row or self.space.refusal(candidate) is None:
                    row = candidate
                    break
        return row


def fewest(rows: Sequence[Row], axes: Sequence[str], masks: Row) -> list[Row]:
    """Returns the smallest subset of a few rows that still covers each value of these axes."""

    def covered_by(subset: Iterable[Row]) -> set[Setting]:
        covered: set[Setting] = set()
        for row in subset:
            masked_axes = [axis for axis, mask in masks.items() if row[axis] == mask]
            covered.update((axis, row[axis]) for axis in masked_axes or axes)
        return covered

    wanted = covered_by(rows)
    for size in range(len(rows)):
        for subset in itertools.combinations(rows, size):
            if covered_by(subset) == wanted:
                return list(subset)
    return list(rows)
