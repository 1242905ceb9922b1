"""Makes a covering array cheaper to run, without losing a goal that it shows."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from harness.matrix.goals import Goal, Goals, Row

# By axis, what each value multiplies a row's time by. A value that is not listed counts as 1.
Costs = Mapping[str, Mapping[Any, float]]
# New rows by their index. None drops one.
Move = Mapping[int, Row | None]


def cost_of(row: Row, costs: Costs) -> float:
    return math.prod(factors.get(row[axis], 1.0) for axis, factors in costs.items())


def cheapen(
    rows: Sequence[Row], goals: Goals, costs: Costs, refusal: Callable[[Row], str | None]
) -> list[Row]:
    """Drops rows, lowers values and swaps them between rows, until no such move saves time.

    Costs multiply, so the swaps end with slow values apart: the checkpoint check of a large
    model runs on two ranks, and its run on four is a numerics check.
    """
    array = _Array(rows, goals, costs, refusal)
    improved = True
    while improved:
        improved = False
        for index in sorted(array.rows, key=lambda index: -cost_of(array.rows[index], costs)):
            improved |= array.dissolve(index) or any(map(array.attempt, array.savings(index)))
    return list(array.rows.values())


class _Array:
    def __init__(
        self, rows: Sequence[Row], goals: Goals, costs: Costs, refusal: Callable[[Row], str | None]
    ) -> None:
        self.rows = dict(enumerate(rows))
        self._goals, self._costs, self._refusal = goals, costs, refusal
        self._widest = max(costs, key=lambda axis: len(costs[axis]))
        self._shown = {index: goals.shown_by(row) for index, row in self.rows.items()}
        self._counts = Counter(itertools.chain.from_iterable(self._shown.values()))

    def _irreplaceable(self, indices: Sequence[int]) -> list[Goal]:
        if len(indices) == 1:
            return [goal for goal in self._shown[indices[0]] if self._counts[goal] == 1]
        own = Counter(itertools.chain.from_iterable(self._shown[index] for index in indices))
        return [goal for goal, count in own.items() if self._counts[goal] == count]

    def attempt(self, move: Move, gaining: Sequence[Goal] = ()) -> bool:
        """Makes the move if the space accepts it, and if it loses no goal."""
        needed = [*gaining, *self._irreplaceable(list(move))]
        new = {index: row for index, row in move.items() if row is not None}
        if not all(any(goal <= row.items() for row in new.values()) for goal in needed):
            return False
        if any(map(self._refusal, new.values())):
            return False
        shown = {index: self._goals.shown_by(row) for index, row in new.items()}
        if not set().union(*shown.values()).issuperset(needed):  # a mask hides some
            return False
        for index in move:
            self._counts.subtract(self._shown.pop(index))
            if index not in new:
                del self.rows[index]
        self._counts.update(itertools.chain.from_iterable(shown.values()))
        self._shown.update(shown)
        self.rows.update(new)
        return True

    def dissolve(self, index: int) -> bool:
        """Hands what only this row shows to others, where they have it free, and drops the row."""
        for goal in sorted(self._irreplaceable([index]), key=lambda goal: sorted(map(str, goal))):
            if self._counts[goal] == 1 and not self._hand_over(goal, index):
                return False
        return self.attempt({index: None})

    def _hand_over(self, goal: Goal, giver: int) -> bool:
        for index, row in list(self.rows.items()):
            if index != giver and len(goal - row.items()) == 1:
                changed = row | dict(goal)
                no_dearer = cost_of(changed, self._costs) <= cost_of(row, self._costs)
                if no_dearer and self.attempt({index: changed}, [goal]):
                    return True
        return False

    def savings(self, index: int) -> Iterator[Move]:
        row, costs = self.rows[index], self._costs
        for axis, factors in costs.items():
            own = factors.get(row[axis], 1.0)
            cheaper = {value: factor for value, factor in factors.items() if factor < own}
            for value in sorted(cheaper, key=cheaper.__getitem__):
                yield {index: row | {axis: value}}
            for partner, other in self.rows.items():
                # The widest axis has its pairs once each, so only rows that agree on it can swap.
                if other[axis] in cheaper and other[self._widest] == row[self._widest]:
                    rests = cost_of(other, costs) / cheaper[other[axis]], cost_of(row, costs) / own
                    if rests[0] < rests[1] and not math.isclose(*rests):
                        yield {index: row | {axis: other[axis]}, partner: other | {axis: row[axis]}}
