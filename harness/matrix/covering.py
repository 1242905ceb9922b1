"""Deterministic covering arrays, under constraints that are known only through a predicate.

The libraries for this take constraints as formulas or over partial rows, and cannot say that
one value hides the others in its row.
"""

import itertools
import random
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

Row = dict[str, Any]
Axes = Mapping[str, Sequence[Hashable]]

# How many different refusals one search works through before it calls its goal impossible.
REFUSALS_FOLLOWED = 8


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

    def clamp(self, row: Row) -> Row:
        return {axis: v if v in self.axes[axis] else self.axes[axis][0] for axis, v in row.items()}

    def first(self) -> Row | None:
        """The accepted row nearest to the first value of every axis."""
        return self.nearest({axis: values[0] for axis, values in self.axes.items()}, {})


class _Goals:
    """The combinations of values that no row has covered yet."""

    def __init__(self, axes: Axes, groups: Iterable[tuple[str, ...]], masks: Row) -> None:
        self._masks = masks
        self.open = {
            group: dict.fromkeys(itertools.product(*(axes[axis] for axis in group)))
            for group in groups
        }
        self._readers = {group: _reader(group) for group in self.open}
        self._groups_of = {axis: [g for g in self.open if axis in g] for axis in axes}

    def _counted(self, row: Row, groups: Iterable[tuple[str, ...]]) -> Iterable[tuple[str, ...]]:
        for axis, value in self._masks.items():
            if row[axis] == value:
                groups = [group for group in groups if axis in group]
        return groups

    def gain(self, row: Row, axis: str) -> int:
        groups = self._counted(row, self.open if axis in self._masks else self._groups_of[axis])
        return sum(self._readers[group](row) in self.open[group] for group in groups)

    def cover(self, row: Row) -> None:
        for group in self._counted(row, self.open):
            self.open[group].pop(self._readers[group](row), None)


def _reader(group: tuple[str, ...]) -> Callable[[Row], tuple[Any, ...]]:
    return itemgetter(*group) if len(group) > 1 else lambda row: (row[group[0]],)


def cover(
    space: Space,
    groups: Iterable[tuple[str, ...]],
    *,
    seed: str,
    given: Sequence[Row] = (),
    masks: Row,
    plain: Collection[str] = (),
) -> list[Row]:
    """Rows, after those given, that hold every accepted combination of each group of axes.

    A row with one of the values in `masks` counts only for the groups with that value's axis.
    Where its value is free, a `plain` axis takes its first, and any other axis a random one.
    """
    base = space.first()
    if base is None:
        return list(given)
    draw = random.Random(seed)
    examples = {
        (axis, value): row
        for axis, values in space.axes.items()
        for value in values
        if (row := space.nearest(base, {axis: value})) is not None
    }
    possible = {
        axis: [value for value in values if (axis, value) in examples]
        for axis, values in space.axes.items()
    }
    space = Space(possible, space.refusal)
    goals = _Goals(possible, groups, masks)
    rows = list(given)
    for row in rows:
        goals.cover(row)

    while group := _fullest(goals):
        values = draw.choice(list(goals.open[group]))
        del goals.open[group][values]
        fixed = dict(zip(group, values, strict=True))
        hidden = {axis: value for axis, value in masks.items() if axis not in fixed}
        clear = space.without(hidden)
        starts = (clear.clamp(examples[pair]) for pair in fixed.items())
        if found := next(filter(None, (clear.nearest(start, fixed) for start in starts)), None):
            rows.append(_improve(found, fixed, clear, goals, draw, plain))
            goals.cover(rows[-1])
    return rows


def _fullest(goals: _Goals) -> tuple[str, ...] | None:
    unfinished = (group for group, combinations in goals.open.items() if combinations)
    return max(unfinished, key=lambda group: len(goals.open[group]), default=None)


def _improve(
    row: Row, fixed: Row, space: Space, goals: _Goals, draw: random.Random, plain: Collection[str]
) -> Row:
    """Gives each free axis in turn the accepted value that covers most, twice over."""
    free = [axis for axis, values in space.axes.items() if axis not in fixed and len(values) > 1]
    for axis in draw.sample(free, len(free)) * 2:
        candidates = [row | {axis: value} for value in space.axes[axis]]
        if axis not in plain:
            draw.shuffle(candidates)
        candidates.sort(key=lambda candidate: -goals.gain(candidate, axis))
        row = next(candidate for candidate in candidates if space.refusal(candidate) is None)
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
