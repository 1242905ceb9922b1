"""Finds, for each result of one set, its counterpart in another."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.results.record import Record


class Test(NamedTuple):
    """All that the two sets hold of one test in one row."""

    before: list[Record]
    after: list[Record]

    def pairs(self) -> Iterator[tuple[Record | None, Record | None]]:
        """Of those that count. A backend is compared with another only if it has no partner."""
        before, after = ([r for r in side if not r.left_over] for side in self)
        for likeness in _LIKENESSES:
            for new in list(after):
                if old := next((r for r in before if likeness(r) == likeness(new)), None):
                    before.remove(old)
                    after.remove(new)
                    yield old, new
        yield from ((old, None) for old in before)
        yield from ((None, new) for new in after)


_LIKENESSES: tuple[Callable[[Record], object], ...] = (
    lambda record: (record.backend, record.run.checked),
    lambda record: record.backend,
    lambda record: None,
)


def tests_of(before: Sequence[Record], after: Sequence[Record]) -> list[Test]:
    tests: defaultdict[tuple[str, str], Test] = defaultdict(lambda: Test([], []))
    for record in _without_copies(before, after):
        tests[record.key].after.append(record)
    # Ids differ where a file lies in no repository, or where one side named it as it was typed.
    unmatched = defaultdict(set)
    for key in tests.keys() - {record.key for record in before}:
        for record in tests[key].after:
            unmatched[record.row, record.typed_id or record.id].add(key)
    present = set(tests)
    for record in before:
        keys = unmatched[record.row, record.typed_id or record.id]
        key = min(keys) if record.key not in present and len(keys) == 1 else record.key
        tests[key].before.append(record)
    return [tests[key] for key in sorted(tests)]


def _without_copies(before: Sequence[Record], after: Sequence[Record]) -> Iterator[Record]:
    """A shard that both sets hold from the very same run took no part in the later one."""
    known = {record.run for record in before}
    rerun = {record.row for record in after if record.run not in known and not record.run.checked}
    for record in after:
        is_copy = record.run in known and record.run.id and not record.run.checked
        if not (is_copy and record.row in rerun):
            yield record
        elif record.ran and not record.is_of_a_whole:
            yield replace(record, left_over=True)
