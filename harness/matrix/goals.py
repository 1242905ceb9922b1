"""The combinations of values that a covering array must hold, and which rows count for them.

A goal is one such combination, for example bf16 together with three ranks. A row covers the
goals whose values it has, with one exception. Some values hide the faults of all the others, as
gradient clipping hides a wrong scale. These are called masks, and a row that has a mask covers
only the goals that include the mask.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from harness.matrix.space import Axes, Row, Setting

Goal = frozenset[Setting]
Group = tuple[str, ...]  # axes whose values are to be combined in every way


def goals_of(axes: Axes, groups: Iterable[Group]) -> list[Goal]:
    """Lists each group's combinations. An axis with one value is in every row, and is left out."""
    varying_groups = [tuple(axis for axis in group if len(axes[axis]) > 1) for group in groups]
    goals = []
    for group in dict.fromkeys(varying_groups):
        if group:
            for values in itertools.product(*(axes[axis] for axis in group)):
                goals.append(frozenset(zip(group, values, strict=True)))
    return goals


class Goals:
    """A set of goals, indexed by their settings so that those of a row are quick to find."""

    def __init__(self, goals: Iterable[Goal], masks: Row) -> None:
        self._masks = masks
        self._by_setting: defaultdict[Setting, set[Goal]] = defaultdict(set)
        for goal in goals:
            self.add(goal)

    def __contains__(self, goal: Goal) -> bool:
        return goal in self._by_setting[next(iter(goal))]

    def add(self, goal: Goal) -> None:
        for setting in goal:
            self._by_setting[setting].add(goal)

    def discard(self, goals: Iterable[Goal]) -> None:
        for goal in goals:
            for setting in goal:
                self._by_setting[setting].discard(goal)

    def containing(self, settings: Iterable[Setting]) -> set[Goal]:
        return set.intersection(*(self._by_setting[setting] for setting in settings))

    def covered_by(self, row: Row, axis: str | None = None) -> set[Goal]:
        """With an axis, this returns only the goals that depend on the row's value for it."""
        settings = frozenset(row.items())
        required = [mask for mask in self._masks.items() if mask in settings]
        if axis is not None and axis not in self._masks:
            required.append((axis, row[axis]))
        if required:
            return set(filter(settings.issuperset, self.containing(required)))
        covered: set[Goal] = set()
        for setting in settings:
            covered.update(filter(settings.issuperset, self._by_setting[setting]))
        return covered
