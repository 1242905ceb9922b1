"""The ledger's entries, as a result names them."""

import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from harness.ledger.bugs import Bug

# A title may hold a semicolon too, but hardly one that is followed by a word and a colon.
_NEXT_REASON = re.compile(r"; (?=(?:\S+|not checked): )")


class KnownBug(NamedTuple):
    id: str
    title: str
    cause: str = ""
    library: str = ""
    versions: str = ""
    link: str = ""

    @classmethod
    def of(cls, bug: "Bug") -> "KnownBug":
        return cls(bug.id, bug.title, bug.cause, bug.its_library, str(bug.versions), bug.link or "")


def reasons_in(known: str) -> list[tuple[str, str]]:
    """Each id and title. The reason of a plain xfail is a title without an id."""
    parts = (reason.partition(": ") for reason in _NEXT_REASON.split(known) if reason)
    return [
        (name, title) if title else ("", name) for name, _, title in parts if name != "not checked"
    ]
