"""Which results count, where several runs or several folders hold them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from harness.results.record import Record, changed_versions, model_id


def latest(records: Sequence[Record]) -> Iterator[Record]:
    """Of the runs into one folder. What a later run did not repeat is marked `left_over`."""
    runs = {(record.row, record.run) for record in records}
    past = {
        (row, run)
        for row, run in runs
        if not run.checked and any(row == its and later.succeeds(run) for its, later in runs)
    }
    kept: defaultdict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda r: (r.run.id, r.severity), reverse=True):
        same_test = kept[record.row, record.id, record.backend]
        later = [other for other in same_test if _of_the_same_files(other, record)]
        if any(_repeats(other, record) for other in later) or _loads_now(record, records):
            continue
        if later or (record.row, record.run) in past:
            if not record.ran or record.is_of_a_whole:
                continue
            record = replace(record, left_over=True)
        same_test.append(record)
        yield record


def merged(folders: Iterable[Iterable[Record]]) -> list[Record]:
    """Of a test that several folders hold, the worst counts."""
    worst: dict[tuple[object, ...], Record] = {}
    for records in folders:
        seen: Counter[tuple[object, ...]] = Counter()
        for record in records:
            test = (*record.key, record.backend, record.left_over)
            seen[test] += 1
            place = (*test, seen[test])
            if place not in worst or record.severity > worst[place].severity:
                worst[place] = record
    return [worst[place] for place in sorted(worst)]


def _of_the_same_files(one: Record, other: Record) -> bool:
    """Two repositories can each have a ds_config.json at their top, which an id cannot tell."""
    return not (one.run.checked and other.run.checked) or one.run.checked == other.run.checked


def _repeats(later: Record, record: Record) -> bool:
    return later.run == record.run or (later.ran and not any(changed_versions(record, later)))


def _loads_now(failure: Record, records: Sequence[Record]) -> bool:
    """Whether it is of a model that did not load, and that a later check has loaded."""
    return failure.is_of_a_whole and any(
        later.run.checked[:1] == failure.run.checked[:1]
        or model_id(later.case["model"]) == failure.id
        for later in records
        if later.run.checked and "model" in later.case and later.run.id > failure.run.id
    )
