"""Varies how the checkpoint cases of the arrays save and resume.

A route is a checkpoint form, a way to resume, or another world size to resume on. As axes of the
arrays, routes would multiply the rows of the slowest check. They are added instead to the
checkpoint rows that the arrays hold anyway. A row takes a route if that pairs the route with a
feature that it has not met yet, such as the row's mode or a model with tied weights. The quickest
rows choose first, and a row is copied only for a route that its mode would otherwise never take.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence

from harness.case import CHECKPOINT_FORMS, RESUMES
from harness.ledger.bugs import concerning
from harness.matrix.mode import ROUTE_AXES, Avoid, Mode
from harness.matrix.reasons import ChosenCase, Purpose, Reason
from harness.matrix.space import Row, Setting

# Two ranks resume on three, which splits shards unevenly. Four resume on two, which merges them.
RESUMED_WORLD_SIZES = {2: 3, 4: 2}
# These load no optimizer shards, so with another world size they would not test resharding.
UNSHARDED_ROUTES = (("resume", "torch"), ("resume", "weights"), ("checkpoint_form", "full"))
# The traits of a model and the settings of a case that change what a checkpoint holds.
TRAITS = ("tied", "frozen", "unused", "running_stats", "scalar")
SWITCHES = ("two_groups", "schedule")


class RouteAssigner:
    """Remembers, across the modes of a family, which features each route has met."""

    def __init__(self) -> None:
        self._met: set[tuple[Setting, Hashable]] = set()

    def assign(self, mode: Mode, rows: Sequence[Row], *, thorough: bool) -> list[Row]:
        """Returns the same rows with routes. If `thorough`, nearly every value is a feature."""
        routed = list(rows)
        for index in sorted(range(len(rows)), key=lambda index: _cost(mode, rows[index])):
            row = rows[index]
            if _can_take_routes(mode, row):
                routed[index] = self._with_routes(mode, row, _features(mode, row, thorough))
        return routed

    def cases_for_the_rest(self, mode: Mode, rows: Sequence[Row]) -> Iterator[ChosenCase]:
        """Copies the quickest of these rows for the routes that the mode has not taken yet."""
        for row in sorted(rows, key=lambda row: _cost(mode, row)):
            if not _can_take_routes(mode, row):
                continue
            while (routed := self._with_routes(mode, row, [_mode_feature(mode)])) != row:
                route = ", ".join(f"{axis}={routed[axis]}" for axis in ROUTE_AXES if axis in routed)
                reason = Reason(Purpose.CHECKPOINT_ROUTE, f"this mode's arrays do not take {route}")
                yield ChosenCase(mode.case(routed), reason)

    def _with_routes(self, mode: Mode, row: Row, features: Collection[Hashable]) -> Row:
        """On each route axis, takes the usable value that meets the most new features, if any."""
        for choices in _route_choices(row):
            new_pairs = {
                route: {(route, feature) for feature in features} - self._met for route in choices
            }
            for route in sorted(choices, key=lambda route: -len(new_pairs[route])):
                if route in UNSHARDED_ROUTES and "resume_world_size" in row:
                    continue
                axis, value = route
                if new_pairs[route] and _is_usable(mode, row | {axis: value}):
                    self._met |= new_pairs[route]
                    row = row | {axis: value}
                    break
        return row


def _can_take_routes(mode: Mode, row: Row) -> bool:
    is_sharded_checkpoint = row["check"] == "checkpoint" and row["world_size"] > 1
    return is_sharded_checkpoint and not mode.refusal(row, Avoid.CRASHES)


def _is_usable(mode: Mode, row: Row) -> bool:
    if mode.refusal(row, Avoid.CRASHES):
        return False
    case = mode.case(row)
    bugs = concerning(mode.bugs, case, mode.backend)
    saves_wrongly = any(quantity.startswith("saved") for bug in bugs for quantity in bug.quantities)
    if case.resume == "torch" and saves_wrongly:
        return False  # the check takes no wrong files to plain torch, so the route would not run
    # The ledger goes by the world size that saves, and would not expect the bugs of another.
    bugs_after_resuming = concerning(mode.bugs, case.transferred or case, mode.backend)
    return all(bug in bugs for bug in bugs_after_resuming)


def _cost(mode: Mode, row: Row) -> tuple[bool, int]:
    return mode.is_large(row["model"]), row["accumulate"] * row["world_size"]


def _route_choices(row: Row) -> Iterator[list[Setting]]:
    """Yields, for each route axis, the values beside the default that this row can try."""
    if row["world_size"] in RESUMED_WORLD_SIZES:
        yield [("resume_world_size", RESUMED_WORLD_SIZES[row["world_size"]])]
    yield [("checkpoint_form", form) for form in CHECKPOINT_FORMS[1:]]
    yield [("resume", way) for way in RESUMES[1:]]


def _mode_feature(mode: Mode) -> Hashable:
    return tuple(mode.options.items())


def _features(mode: Mode, row: Row, thorough: bool) -> list[Hashable]:
    traits = mode.models[row["model"]]
    features: list[Hashable] = [_mode_feature(mode)]
    features += [trait for trait in TRAITS if getattr(traits, trait)]
    features += [switch for switch in SWITCHES if row[switch]]
    if thorough:
        features += [(axis, row[axis]) for axis in ("model", "precision", "optimizer")]
        features += mode.case(row).options.items()
    return features
