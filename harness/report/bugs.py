"""The known bugs that a page's results name, each described once."""

import functools
import re
from typing import Any

from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.releases import measured
from harness.results.known_bugs import KnownBug, reasons_in
from harness.results.record import Record

_WEB_ADDRESS = re.compile(r"https?://\S+", re.IGNORECASE)


class BugCatalog:
    def __init__(self) -> None:
        self.cards: list[dict[str, Any]] = []
        self._places: dict[str, int] = {}

    def places_of(self, record: Record) -> list[int]:
        """Among the cards: of the bugs that excuse it, or else of those that it looks like."""
        # A remark on the release may follow the id of one that it only fits.
        named = reasons_in(record.known) or [
            (name.partition(", ")[0], title)
            for fit in record.fits
            for name, title in reasons_in(fit)
        ]
        return [self._place_of(name, title, record) for name, title in named]

    def _place_of(self, name: str, title: str, record: Record) -> int:
        stored = next((bug for bug in record.bugs if bug.id == name), None)
        bug = (self._built_in.get(name) or stored) if name else None
        key = name if bug else ": ".join(filter(None, (name, title)))
        if key not in self._places:
            self._places[key] = len(self.cards)
            self.cards.append(_card(bug) if bug else {"id": key, "title": key})
        return self._places[key]

    @functools.cached_property
    def _built_in(self) -> dict[str, KnownBug]:
        """As they stand today, since a bug may have been reported or fixed after the run."""
        return {bug.id: KnownBug.of(bug) for bug in read_ledgers(built_in_files())}


def _card(bug: KnownBug) -> dict[str, Any]:
    versions = re.sub(r"^==", "", bug.versions).replace(",", ", ") or "in every release"
    seen = measured(bug.id)
    return {
        "id": bug.id,
        "title": bug.title,
        "cause": bug.cause,
        "releases": f"{bug.library} {versions}".strip(),
        "measured": str(seen) if seen.seen else "",
        "upstream": bug.link or "not reported",
        "isLink": bool(_WEB_ADDRESS.fullmatch(bug.link)),
    }
