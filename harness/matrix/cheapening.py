"""Rearranges a covering array so that it runs in less time and still covers the same goals.

A row's time is estimated as a product, with one factor for each of its values. The search goes
through the rows from the slowest down, and tries three kinds of move on each:

1. Drop the row, after handing the goals that only it covers to other rows.
2. Replace one of its values with a cheaper one.
3. Swap one of its values with the cheaper value of a quicker row.

A move is made only if its rows are accepted and no goal is lost, and the search ends when no move
is left. Since the factors multiply, slow values end up apart: the checkpoint check of a large
model runs on two ranks, and its run on four ranks is a numerics check.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.matrix.goals import Goal, Goals
from harness.matrix.space import Row, Space

# By axis, what each value multiplies a row's time by. A value that is not listed counts as 1.
Costs = Mapping[str, Mapping[Any, float]]
# New rows, by the index of the row that each replaces.
Move = Mapping[int, Row]


def cost_of(row: Row, costs: Costs) -> float:
    return math.prod(factors.get(row[axis], 1.0) for axis, factors in costs.items())


def cheapen(rows: Sequence[Row], *, goals: Goals, costs: Costs, space: Space) -> list[Row]:
    search = _Search(rows, goals=goals, costs=costs, space=space)
    improved = True
    while improved:
        improved = False
        for index in sorted(search.rows, key=lambda index: -cost_of(search.rows[index], costs)):
            if search.try_to_drop(index) or search.try_to_speed_up(index):
                improved = True
    return list(search.rows.values())


class _Search:
    def __init__(self, rows: Sequence[Row], *, goals: Goals, costs: Costs, space: Space) -> None:
        self.rows = dict(enumerate(rows))
        self._goals = goals
        self._space = space
        self._costs = {
            axis: {value: factor for value, factor in factors.items() if value in space.axes[axis]}
            for axis, factors in costs.items()
        }
        self._widest_axis = max(self._costs, key=lambda axis: len(self._costs[axis]))
        self._covered = {index: goals.covered_by(row) for index, row in self.rows.items()}
        self._times_covered: Counter[Goal] = Counter()
        for covered in self._covered.values():
            self._times_covered.update(covered)

    def try_to_drop(self, index: int) -> bool:
        # Sorted, because the order of a set differs from one process to the next.
        for goal in sorted(self._only_in([index]), key=lambda goal: sorted(map(str, goal))):
            if self._times_covered[goal] == 1 and not self._hand_over(goal, giver=index):
                return False
        if self._only_in([index]):  # a row that took one goal over may have given up another
            return False
        self._times_covered.subtract(self._covered.pop(index))
        del self.rows[index]
        return True

    def try_to_speed_up(self, index: int) -> bool:
        return any(self._try_move(move) for move in self._cheaper_moves(index))

    def _only_in(self, indices: Sequence[int]) -> list[Goal]:
        """Lists the goals that no row but these covers."""
        if len(indices) == 1:
            return [goal for goal in self._covered[indices[0]] if self._times_covered[goal] == 1]
        times_here: Counter[Goal] = Counter()
        for index in indices:
            times_here.update(self._covered[index])
        return [goal for goal, times in times_here.items() if self._times_covered[goal] == times]

    def _try_move(self, move: Move, must_gain: Sequence[Goal] = ()) -> bool:
        needed = [*must_gain, *self._only_in(list(move))]
        # This quick test ignores masks, and rules out most moves.
        for goal in needed:
            if not any(goal <= row.items() for row in move.values()):
                return False
        if any(self._space.refusal(row) for row in move.values()):
            return False
        covered = {index: self._goals.covered_by(row) for index, row in move.items()}
        if not set().union(*covered.values()).issuperset(needed):
            return False
        for index, row in move.items():
            self._times_covered.subtract(self._covered[index])
            self._times_covered.update(covered[index])
            self._covered[index] = covered[index]
            self.rows[index] = row
        return True

    def _hand_over(self, goal: Goal, giver: int) -> bool:
        """Has another row cover the goal, by changing one value at no extra cost."""
        for index, row in self.rows.items():
            differing = [axis for axis, value in goal if row[axis] != value]
            if index == giver or len(differing) != 1:
                continue
            changed = row | dict(goal)
            is_no_slower = cost_of(changed, self._costs) <= cost_of(row, self._costs)
            if is_no_slower and self._try_move({index: changed}, must_gain=[goal]):
                return True
        return False

    def _cheaper_moves(self, index: int) -> Iterator[Move]:
        row = self.rows[index]
        # Each pair with the widest axis tends to be covered just once, so a swap between rows
        # that differ on that axis would lose one.
        partners = {
            other_index: other
            for other_index, other in self.rows.items()
            if other[self._widest_axis] == row[self._widest_axis]
        }
        for axis, factors in self._costs.items():
            current = factors.get(row[axis], 1.0)
            cheaper = {value: factor for value, factor in factors.items() if factor < current}
            for value in sorted(cheaper, key=lambda value: cheaper[value]):
                yield {index: row | {axis: value}}
            rest_of_row = cost_of(row, self._costs) / current
            for other_index, other in partners.items():
                if other[axis] not in cheaper:
                    continue
                # A swap saves time if it moves the slow value to the otherwise quicker row.
                rest_of_other = cost_of(other, self._costs) / cheaper[other[axis]]
                if rest_of_other < rest_of_row and not math.isclose(rest_of_other, rest_of_row):
                    yield {
                        index: row | {axis: other[axis]},
                        other_index: other | {axis: row[axis]},
                    }
