"""What a covering array must show: combinations of values, and which rows count for them."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

Row = dict[str, Any]
Axes = Mapping[str, Sequence[Hashable]]
Setting = tuple[str, Any]  # an axis and one of its values
Goal = frozenset[Setting]


def goals_of(axes: Axes, groups: Iterable[tuple[str, ...]]) -> list[Goal]:
    """Each group's combinations, less the axes that have one value and so are in every row."""
    varying = {axis for axis, values in axes.items() if len(values) > 1}
    unique = dict.fromkeys(tuple(axis for axis in group if axis in varying) for group in groups)
    return [
        frozenset(zip(group, values, strict=True))
        for group in filter(None, unique)
        for values in itertools.product(*(axes[axis] for axis in group))
    ]


class Goals:
    """A set of goals. A row with a masking value counts only for the goals with that value."""

    def __init__(self, goals: Iterable[Goal], masks: Row) -> None:
        self._masks = frozenset(masks.items())
        self._with: defaultdict[Setting, set[Goal]] = defaultdict(set)
        for goal in goals:
            self.add(goal)

    def __contains__(self, goal: Goal) -> bool:
        return goal in self._with[next(iter(goal))]

    def add(self, goal: Goal) -> None:
        for setting in goal:
            self._with[setting].add(goal)

    def discard(self, goals: Iterable[Goal]) -> None:
        for goal in goals:
            for setting in goal:
                self._with[setting].discard(goal)

    def containing(self, goal: Goal) -> set[Goal]:
        return set.intersection(*(self._with[setting] for setting in goal))

    def shown_by(self, row: Row, axis: str | None = None) -> set[Goal]:
        """With an axis, only those that depend on its value."""
        settings = frozenset(row.items())
        needed = settings & self._masks
        if axis is not None and all(axis != masked for masked, _ in self._masks):
            needed |= {(axis, row[axis])}
        if needed:
            return set(filter(settings.issuperset, self.containing(needed)))
        return {
            goal
            for setting in settings
            for goal in filter(settings.issuperset, self._with[setting])
        }
