"""A space of rows, some of which are refused, and the search for an accepted one.

An axis is a setting with a list of values, the default first. A row gives each axis one value.
Which rows are allowed is known only through a function that returns the reason for refusing a
row. There are far too many rows to list, so accepted ones are found by local search.
"""

import itertools
import random
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Axes = Mapping[str, Sequence[Hashable]]
Row = dict[str, Any]
Setting = tuple[str, Any]  # an axis and one of its values

# How many different refusals one search works through before it gives up.
REFUSALS_FOLLOWED = 24
# How many random rows are tried before a space is called empty.
ROWS_DRAWN = 200


@dataclass(frozen=True)
class Space:
    axes: Axes
    refusal: Callable[[Row], str | None]  # returns None for an accepted row

    @property
    def defaults(self) -> Row:
        return {axis: values[0] for axis, values in self.axes.items()}

    def nearest(self, row: Row, fixed: Mapping[str, Any]) -> Row | None:
        """Finds an accepted row that has the fixed values and is otherwise much like `row`.

        This is a breadth-first search that changes one value at a time. A change that brings a
        new reason for refusal has got past the old one, so only such changes are followed up.
        """
        start = row | dict(fixed)
        reason = self.refusal(start)
        if reason is None:
            return start
        queue = [start]
        reasons_seen = {reason}
        for current in itertools.islice(queue, REFUSALS_FOLLOWED):
            for neighbour in self._neighbours(current, fixed):
                reason = self.refusal(neighbour)
                if reason is None:
                    return neighbour
                if reason not in reasons_seen:
                    reasons_seen.add(reason)
                    queue.append(neighbour)
        return None

    def _neighbours(self, row: Row, fixed: Collection[str]) -> Iterator[Row]:
        for axis, values in self.axes.items():
            if axis not in fixed:
                for value in values:
                    if value != row[axis]:
                        yield {**row, axis: value}

    def plainest(self) -> Row | None:
        """Finds an accepted row close to the defaults, or None if the space seems empty."""
        row = self.nearest(self.defaults, {})
        if row is not None:
            return row
        # If one reason stands for two conditions, `nearest` cannot see that it has met the first.
        # So draw rows at random, and move an accepted one back towards the defaults.
        rng = random.Random(0)
        for _ in range(ROWS_DRAWN):
            row = {axis: rng.choice(values) for axis, values in self.axes.items()}
            if self.refusal(row) is None:
                for axis, default in self.defaults.items():
                    if self.refusal(row | {axis: default}) is None:
                        row[axis] = default
                return row
        return None

    def examples(self) -> dict[Setting, Row]:
        """Finds an accepted row for each value that has one."""
        base = self.plainest()
        if base is None:
            return {}
        examples = {}
        for axis, values in self.axes.items():
            for value in values:
                if row := self.nearest(base, {axis: value}):
                    examples[axis, value] = row
        return examples

    def within(self, settings: Collection[Setting]) -> "Space":
        """Returns this space with only these values."""
        axes = {
            axis: [value for value in values if (axis, value) in settings]
            for axis, values in self.axes.items()
        }
        return Space(axes, self.refusal)

    def without(self, unwanted: Row) -> "Space":
        """Returns this space without these values. An axis keeps a value that is its only one."""
        axes = dict(self.axes)
        for axis, value in unwanted.items():
            axes[axis] = [other for other in axes[axis] if other != value] or axes[axis]
        return Space(axes, self.refusal)

    def clamp(self, row: Row) -> Row:
        """Replaces each value that this space lacks with its axis's default."""
        return {
            axis: value if value in self.axes[axis] else self.axes[axis][0]
            for axis, value in row.items()
        }
