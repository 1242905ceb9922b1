"""A race between streams, and how it reads. This module needs no torch."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from harness.causes import Cause
from harness.causes.state import unordered_accesses


@dataclass(frozen=True)
class Access:
    action: str  # such as "all_reduce writes it"
    file: str
    line: int
    function: str
    stream: str  # in words
    callers: tuple[str, ...] = ()  # as FILE:FUNCTION, where they are known

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def is_at(self, place: str) -> bool:
        """`place` is `FILE:LINE` or `FILE:FUNCTION`, and may leave out the file's folders."""
        own = (self.place, f"{self.file}:{self.function}", *self.callers)
        return any(f"/{name}".endswith(f"/{place.lstrip('/')}") for name in own)

    def __str__(self) -> str:
        return f"{self.action} at {self.place} in {self.function}, on {self.stream}"


@dataclass(frozen=True)
class Race:
    """Two accesses to the same memory, which a GPU may make in either order or at once."""

    first: Access  # the one that was issued first
    second: Access
    missing: str  # the call that would order them
    reuse: str = ""  # where the allocator's reuse of memory is part of it, that in words
    related: tuple[Access, ...] = ()  # of a freed tensor, its allocation and its memory's reuse
    repeats: tuple[Access, ...] = ()  # the second access, as other callers reached it
    tensor: str = ""
    ranks: tuple[int, ...] = ()

    @property
    def places(self) -> tuple[str, str]:
        return self.first.place, self.second.place

    @property
    def cause(self) -> Cause:
        """Without lines and streams, so that it stays the same as the code around it changes."""
        first, second = (
            (access.action, access.function, access.file.rpartition("/")[2])
            for access in (self.first, self.second)
        )
        return unordered_accesses(first, second)

    def is_between(self, *pairs: Sequence[str]) -> bool:
        """Whether one of these pairs of places fits it, under each of the callers that it had.

        A tensor may be used and freed in any model's code, so its related places count too.
        """
        return all(
            any(
                one.is_at(places[0]) and other.is_at(places[1])
                for one, other in itertools.permutations((self.first, second, *self.related), 2)
                for places in pairs
            )
            for second in (self.second, *self.repeats)
        )

    @property
    def details(self) -> dict[str, str]:
        """By their labels."""
        details = {
            "tensor": self.tensor,
            "first access": str(self.first),
            "second access": str(self.second),
            "same memory": self.reuse,
            "missing": self.missing,
        }
        return {label: text for label, text in details.items() if text}

    def lines(self) -> list[str]:
        return [f"{label}: {text}" for label, text in self.details.items()]

    def __str__(self) -> str:
        ranks = ", ".join(map(str, self.ranks))
        headline = f"race, seen on rank{'s' if len(self.ranks) > 1 else ''} {ranks}"
        return "\n  ".join([headline, *self.lines()])

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Race":
        fields = json.loads(text)
        accesses: dict[str, Any] = {name: _access(fields[name]) for name in ("first", "second")}
        accesses |= {name: tuple(map(_access, fields[name])) for name in ("related", "repeats")}
        return cls(**fields | accesses | {"ranks": tuple(fields["ranks"])})


def _access(fields: dict[str, Any]) -> Access:
    return replace(Access(**fields), callers=tuple(fields["callers"]))


def merged(races: Iterable[Race]) -> list[Race]:
    """One for each pair of places, with all the ranks and callers that it had."""
    by_places: dict[tuple[str, str], Race] = {}
    for race in races:
        known = by_places.get(race.places, race)
        ranks = tuple(sorted({*known.ranks, *race.ranks}))
        seconds = dict.fromkeys((known.second, *known.repeats, race.second, *race.repeats))
        repeats, tensor = tuple(seconds)[1:], known.tensor or race.tensor
        by_places[race.places] = replace(known, repeats=repeats, ranks=ranks, tensor=tensor)
    return list(by_places.values())


def described(races: Sequence[Race]) -> str:
    """One missing call can leave an access unordered with many, so those get only a line each."""
    by_first_place: dict[str, list[Race]] = {}
    for race in races:
        by_first_place.setdefault(race.first.place, []).append(race)
    lines = []
    for first, *others in by_first_place.values():
        lines += [str(first), *(f"  also unordered with the first: {o.second}" for o in others)]
    return "\n".join(lines)


class RacesFound(AssertionError):
    """Code that ran to its end on emulated GPUs would race on real ones."""

    def __init__(self, races: Sequence[Race]) -> None:
        super().__init__(races)
        self.races = races

    def __str__(self) -> str:
        return described(self.races)
