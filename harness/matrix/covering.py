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

    def first(self) -> Row | None:
        """The accepted row nearest to the first value of every axis."""
        return self.nearest({axis: values[0] for axis, values in self.axes.items()}, {})


class _Goals:
    """The combinations of values that no row has covered yet."""

    def __init__(self, axes: Axes, groups: Iterable[tuple[str, ...]], masking: str | None) -> None:
        self._masking = masking
        self.open = {
            group: dict.fromkeys(itertools.product(*(axes[axis] for axis in group)))
            for group in groups
        }
        self._readers = {group: _reader(group) for group in self.open}
        self._groups_of = {axis: [g for g in self.open if axis in g] for axis in axes}

    def _counted(self, row: Row, groups: Iterable[tuple[str, ...]]) -> Iterable[tuple[str, ...]]:
        if self._masking is not None and row[self._masking] is not None:
            return [group for group in groups if self._masking in group]
        return groups

    def gain(self, row: Row, axis: str) -> int:
        groups = self._counted(row, self.open if axis == self._masking else self._groups_of[axis])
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
    masking: str | None = None,
    plain: Collection[str] = (),
) -> list[Row]:
    """Rows, after those given, that hold every accepted combination of each group of axes.

    A row in which the `masking` axis is not None counts only for the groups with that axis.
    Where its value is free, a `plain` axis takes its first, and any other axis a random one.
    """
    base = space.first()
    if base is None:
        return []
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
    goals = _Goals(possible, groups, masking)
    rows = list(given)
    for row in rows:
        goals.cover(row)

    while group := _fullest(goals):
        values = draw.choice(list(goals.open[group]))
        del goals.open[group][values]
        fixed = dict(zip(group, values, strict=True))
        starts = [examples[pair] for pair in fixed.items()]
        if masking is not None:
            fixed.setdefault(masking, None)
        if found := next(filter(None, (space.nearest(start, fixed) for start in starts)), None):
            rows.append(_improve(found, fixed, space, goals, draw, plain))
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
