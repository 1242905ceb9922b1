"""A diff against earlier results, in the page's words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.results.diff import REGRESSIONS, Change, Diff, Kind
from harness.results.record import Record

_WORDS = {Kind.DRIFTED: "errors grew"}
_BISECT = "bisect: "


class Since(NamedTuple):
    before: Sequence[Record]
    diff: Diff

    @property
    def date(self) -> str:
        times = (record.time for record in self.before if not record.is_damaged)
        return max(times, default="")[:10]


def label_of(change: Change) -> str:
    return _WORDS.get(change.kind, change.kind.value)


def is_regression(change: Change | None) -> bool:
    return change is not None and change.kind in REGRESSIONS


def described(change: Change) -> dict[str, Any]:
    """Without what the page shows of every result: its reason, its known bug and its command."""
    starts_with_reason = change.kind in (Kind.NEWLY_DIVERGES, Kind.NEWLY_FAILS)
    lines = change.details[starts_with_reason:]
    notes = [line for line in lines if not line.startswith(("repeat: ", "known: ", _BISECT))]
    if change.before and not any(note.startswith("before: ") for note in notes):
        excuse = ", through a known bug" if change.before.known else ""
        notes.insert(0, f"before: {change.before.outcome.value}{excuse}")
    bisect = [line.removeprefix(_BISECT) for line in lines if line.startswith(_BISECT)]
    return {"notes": notes, "bisect": bisect}
