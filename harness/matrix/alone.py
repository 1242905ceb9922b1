"""Each option alone beside the defaults, so that no other option's failure can hide its own."""

import itertools
from collections.abc import Iterator

from harness.case import Case
from harness.matrix.goals import Row
from harness.matrix.mode import Mode

_LOOP_OPTIONS = ("no_sync", "clip", "recompute", "two_groups", "schedule")


def cases_alone(mode: Mode) -> list[Case]:
    return [mode.case(row) for fixed in _settings(mode) if (row := _plainest(mode, fixed))]


def _settings(mode: Mode) -> Iterator[Row]:
    possible = mode.possible
    for check, precision in itertools.product(possible["check"], possible["precision"]):
        yield {"check": check, "precision": precision}
    # Many faults of an option show only in what is kept between micro-batches.
    accumulating = {"check": "numerics", "accumulate": 2}
    yield accumulating
    for axis in filter(possible.__contains__, (*_LOOP_OPTIONS, *mode.engine.axes)):
        yield from ({**accumulating, axis: value} for value in mode.axes[axis][1:])


def _plainest(mode: Mode, fixed: Row) -> Row | None:
    """What the mode refuses with accumulation runs without. What is known to crash does not run."""
    for settings in (fixed, {axis: v for axis, v in fixed.items() if axis != "accumulate"}):
        if all(value in mode.possible[axis] for axis, value in settings.items()):
            space = mode.sound(mode.space({axis: [value] for axis, value in settings.items()}))
            if row := space.nearest(space.defaults, {}):
                return row
    return None
