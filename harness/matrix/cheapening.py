"""Makes a covering array cheaper to run, without losing a goal that it shows."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from harness.matrix.goals import Goals, Row

# By axis, what each value multiplies a row's time by. A value that is not listed counts as 1.
Costs = Mapping[str, Mapping[Any, float]]


def cost_of(row: Row, costs: Costs) -> float:
    return math.prod(factors.get(row[axis], 1.0) for axis, factors in costs.items())


def cheapen(
    rows: Sequence[Row], goals: Goals, costs: Costs, refusal: Callable[[Row], str | None]
) -> list[Row]:
    """Drops rows, lowers values and swaps them between rows, until no such move saves time.

    Costs multiply, so the swaps end with slow values apart: the checkpoint check of a large
    model runs on two ranks, and its run on four is a numerics check.
    """
    current = dict(enumerate(rows))
    shown = {index: goals.shown_by(row) for index, row in current.items()}
    counts = Counter(itertools.chain.from_iterable(shown.values()))

    def attempt(move: Mapping[int, Row | None]) -> bool:
        before = Counter(itertools.chain.from_iterable(shown[index] for index in move))
        irreplaceable = [goal for goal, count in before.items() if counts[goal] == count]
        new = {index: row for index, row in move.items() if row is not None}
        settings = [row.items() for row in new.values()]
        if not all(any(goal <= held for held in settings) for goal in irreplaceable):
            return False
        if any(map(refusal, new.values())):
            return False
        after = {index: goals.shown_by(row) for index, row in new.items()}
        if not set().union(*after.values()).issuperset(irreplaceable):  # a mask hides some
            return False
        counts.subtract(before)
        counts.update(itertools.chain.from_iterable(after.values()))
        for index in move.keys() - new.keys():
            del current[index], shown[index]
        current.update(new)
        shown.update(after)
        return True

    improved = True
    while improved:
        improved = False
        for index in sorted(current, key=lambda index: -cost_of(current[index], costs)):
            improved |= any(map(attempt, _savings(index, current, costs)))
    return list(current.values())


def _savings(index: int, rows: Mapping[int, Row], costs: Costs) -> Iterator[dict[int, Row | None]]:
    row = rows[index]
    yield {index: None}
    cost = cost_of(row, costs)
    widest = max(costs, key=lambda axis: len(costs[axis]))
    for axis, factors in costs.items():
        own = factors.get(row[axis], 1.0)
        cheaper = {value: factor for value, factor in factors.items() if factor < own}
        for value in sorted(cheaper, key=cheaper.__getitem__):
            yield {index: row | {axis: value}}
        for other_index, other in rows.items():
            # The widest axis has its pairs once each, so only rows that agree on it can swap.
            if other[axis] in cheaper and other[widest] == row[widest]:
                rest_of_other = cost_of(other, costs) / cheaper[other[axis]]
                if rest_of_other < cost / own and not math.isclose(rest_of_other, cost / own):
                    yield {index: row | {axis: other[axis]}, other_index: other | {axis: row[axis]}}
