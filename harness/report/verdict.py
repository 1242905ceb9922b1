"""What the page opens with. No filter changes it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from harness.report.changes import Since, is_regression, label_of
from harness.report.items import Group, Item, is_a_run
from harness.report.wording import counted, summary_of
from harness.results.record import Standing


def verdict_of(items: Sequence[Item], since: Since | None) -> dict[str, Any]:
    groups = Counter(item.group for item in items)
    new = [i for i in items if (is_regression(i.change) if since else i.group is Group.NEW)]
    unchanged = [item for item in items if not is_regression(item.change)]
    # Neither new nor known, and so never to be read as all being well.
    remarks = {
        "unexplained failure{s} from before": sum(
            since is not None and item.group is Group.NEW for item in unchanged
        ),
        "earlier failure{s} not run again": sum(map(_is_an_open_failure, unchanged)),
        "expected failure{s} did not happen": groups[Group.STALE],
    }
    gaps = list(_gaps(items))
    clauses = [counted(len(new), "regression{s}" if since else "new failure{s}")] if new else []
    clauses += gaps
    if not any(groups[g] for g in (Group.NEW, Group.STALE, Group.KNOWN, Group.PASSED)):
        clauses.append("no test ran to its end" if gaps else "no test ran")
    elif not new:
        clauses.append("nothing new is wrong in the rest" if gaps else "nothing new is wrong")
    clauses += [counted(count, words) for words, count in remarks.items() if count]
    if groups[Group.KNOWN]:
        clauses.append(counted(groups[Group.KNOWN], "known failure{s}"))
    headline = "; ".join(clauses)
    is_well = clauses[0] == "nothing new is wrong" and not any(remarks.values())
    return {
        "headline": headline[0].upper() + headline[1:],
        "tone": "bad" if new or gaps else "good" if is_well else "mixed",
        "alerts": [_alert(item) for item in items if is_a_run(item.record)],
        "since": since and _since(items, since),
    }


def _is_an_open_failure(item: Item) -> bool:
    record = item.record
    return record.left_over and not (record.is_sound or record.known)


def _gaps(items: Sequence[Item]) -> Iterator[str]:
    cut = [item.record for item in items if item.group is Group.CUT_SHORT]
    if any(not record.is_damaged for record in cut):
        yield "the run was cut short"
    if damaged := sum(record.outcome is Standing.DAMAGED for record in cut):
        yield counted(damaged, "result file{s} cannot be read")


def _alert(item: Item) -> str:
    record = item.record
    place = ", ".join(filter(None, (record.row, record.run.shard and f"shard {record.run.shard}")))
    return f"{place}: {summary_of(item)}" if place else summary_of(item)


def _since(items: Sequence[Item], since: Since) -> dict[str, Any]:
    kinds = Counter(label_of(item.change) for item in items if item.change)
    tally = ", ".join(f"{label} ({count:,})" for label, count in kinds.items())
    return {
        "date": since.date,
        "lines": [tally or "no result changed", *since.diff.circumstances()],
    }
