"""What the page lists: each result with its group, and with how it changed."""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.report.changes import Since, is_regression
from harness.results.diff import Change, Kind
from harness.results.record import WHOLE_ROW, WHOLE_RUN, Record, Standing


class Group(enum.Enum):
    """What needs the reader most comes first."""

    NEW = "new"
    CUT_SHORT = "cut"
    STALE = "stale"  # a known bug did not show
    KNOWN = "known"
    NOT_RUN = "not-run"
    PASSED = "passed"


class Item(NamedTuple):
    name: str  # in the page's address, and so the same from night to night
    record: Record
    group: Group
    change: Change | None
    is_missing: bool  # its record is the earlier run's


def is_a_run(record: Record) -> bool:
    return record.id.startswith((WHOLE_RUN, WHOLE_ROW))


def items_of(records: Sequence[Record], since: Since | None) -> list[Item]:
    has_backends = len({record.backend for record in records} - {""}) > 1
    taken: Counter[str] = Counter()
    items = []
    for record, change, is_missing in _with_changes(records, since):
        name = _name_of(record, has_backends)
        taken[name] += 1  # several tests may check one case
        if taken[name] > 1:
            name += f" ({taken[name]})"
        group = Group.NOT_RUN if is_missing else _group_of(record)
        items.append(Item(name, record, group, change, is_missing))
    return sorted(items, key=_urgency)


def _with_changes(
    records: Sequence[Record], since: Since | None
) -> Iterator[tuple[Record, Change | None, bool]]:
    changes: defaultdict[object, list[Change]] = defaultdict(list)
    for change in since.diff.changes if since else ():
        changes[_identity(change.record)].append(change)
    for record in records:
        own = changes.get(_identity(record))
        found = own.pop(0) if own else None
        # The verdict names a damaged file and a broken run, whatever happened before.
        yield record, None if record.is_damaged or is_a_run(record) else found, False
    for rest in changes.values():
        for change in rest:
            is_damaged = change.record.is_damaged
            yield change.record, None if is_damaged else change, not is_damaged


def _identity(record: Record) -> object:
    """Not the object itself: a diff marks some of its records as left over, in copies."""
    return record.key, record.backend, record.run, record.outcome, record.time, record.message


def _name_of(record: Record, has_backends: bool) -> str:
    place = ", ".join(filter(None, (record.row, record.backend * has_backends)))
    name = f"{record.id} [{place}]" if place else record.id
    if record.left_over:
        name += f" in {record.run.id or record.time}"
    return name.encode(errors="replace").decode()  # an address holds no stray surrogate


def _group_of(record: Record) -> Group:
    if is_a_run(record) or record.outcome in (Standing.DAMAGED, Standing.UNFINISHED):
        return Group.CUT_SHORT
    if record.left_over or not record.ran:
        return Group.NOT_RUN
    if record.stale_ledger:
        return Group.STALE
    if record.is_sound:
        return Group.PASSED
    return Group.KNOWN if record.known else Group.NEW


def _urgency(item: Item) -> tuple[object, ...]:
    record = item.record
    kind = list(Kind).index(item.change.kind) if item.change else len(Kind)
    place = (
        list(Group).index(item.group),
        not is_a_run(record),
        list(Standing).index(record.outcome),
    )
    return not is_regression(item.change), kind, *place, record.known, item.name
