"""Deals the checkpoint check's routes out to the checkpoint rows that the arrays hold.

As axes of the arrays, they would multiply the rows of the slowest check.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence

from harness.case import CHECKPOINT_FORMS, RESUMES
from harness.ledger.bugs import concerning
from harness.matrix.goals import Row, Setting
from harness.matrix.mode import MASKS, Mode

# By a row's world size: to a number of ranks that does not divide it, and to one that does.
RESUMED_WORLD_SIZES = {2: 3, 4: 2}
# On other ranks, these would not load the optimizer's shards.
UNSHARDED_ROUTES = (("resume", "torch"), ("resume", "weights"), ("checkpoint_form", "full"))
# What changes the contents of a checkpoint.
TRAITS = ("tied", "frozen", "unused", "running_stats", "scalar")
SWITCHES = ("two_groups", "schedule")


class RouteAssigner:
    """For one engine. A row takes a route if that shows something new."""

    def __init__(self) -> None:
        self._shown: set[tuple[Setting, Hashable]] = set()

    def assign(self, mode: Mode, rows: Sequence[Row], thorough: bool) -> list[Row]:
        """The same rows, with routes. `thorough` pairs those with every value, not a few."""
        dealt = list(rows)
        for index in sorted(range(len(rows)), key=lambda index: _cost(mode, rows[index])):
            for choices in _routes(rows[index]) if _takes_routes(mode, rows[index]) else ():
                facts = _facts(mode, rows[index], thorough)
                dealt[index] = self._best(mode, dealt[index], choices, facts)
        return dealt

    def remainder(self, mode: Mode, rows: Sequence[Row]) -> Iterator[Row]:
        """Copies of these rows, for the routes that no row of the mode has taken."""
        facts = [_mode_fact(mode)]
        for row in sorted(rows, key=lambda row: _cost(mode, row)):
            while _takes_routes(mode, row):
                routed = row
                for choices in _routes(row):
                    routed = self._best(mode, routed, choices, facts)
                if routed is row:
                    break
                yield routed

    def _best(
        self, mode: Mode, row: Row, choices: Sequence[Setting], facts: Collection[Hashable]
    ) -> Row:
        def news(route: Setting) -> set[tuple[Setting, Hashable]]:
            return {(route, fact) for fact in facts} - self._shown

        for route in sorted(filter(news, choices), key=lambda route: -len(news(route))):
            routed = row | dict([route])
            hides_resharding = route in UNSHARDED_ROUTES and "resume_world_size" in row
            if not hides_resharding and _is_sound(mode, routed):
                self._shown |= news(route)
                return routed
        return row


def _is_sound(mode: Mode, row: Row) -> bool:
    """The ledger goes by the saving run's world size, and would not expect another's bugs."""
    if mode.refusal(row, mode.crashes):
        return False
    case = mode.case(row)
    own = concerning(mode.bugs, case, mode.backend)
    if case.resume == "torch" and any(q.startswith("saved") for b in own for q in b.quantities):
        return False  # wrong files are not taken to plain torch, so the route would not run
    later = concerning(mode.bugs, case.transferred or case, mode.backend)
    return all(bug in own for bug in later)


def _takes_routes(mode: Mode, row: Row) -> bool:
    is_candidate = row["check"] == "checkpoint" and row["world_size"] != MASKS["world_size"]
    return is_candidate and not mode.refusal(row, mode.crashes)


def _cost(mode: Mode, row: Row) -> tuple[bool, int]:
    return mode.is_large(row["model"]), row["accumulate"] * row["world_size"]


def _routes(row: Row) -> Iterator[list[Setting]]:
    """For each axis, the values that a row can try."""
    if row["world_size"] in RESUMED_WORLD_SIZES:
        yield [("resume_world_size", RESUMED_WORLD_SIZES[row["world_size"]])]
    yield [("checkpoint_form", form) for form in CHECKPOINT_FORMS[1:]]
    yield [("resume", way) for way in RESUMES[1:]]


def _mode_fact(mode: Mode) -> Hashable:
    return tuple(mode.options.items())


def _facts(mode: Mode, row: Row, thorough: bool) -> list[Hashable]:
    traits = mode.models[row["model"]]
    facts: list[Hashable] = [_mode_fact(mode)]
    facts += [trait for trait in TRAITS if getattr(traits, trait)]
    facts += [switch for switch in SWITCHES if row[switch]]
    if thorough:
        facts += [(axis, row[axis]) for axis in ("model", "precision", "optimizer")]
        facts += mode.case(row).options.items()
    return facts
