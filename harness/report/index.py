"""What the page needs of every result to list, count and filter it."""

from collections.abc import Sequence
from typing import Any

from harness.case import typed_path
from harness.report.bugs import BugCatalog
from harness.report.changes import is_regression, label_of
from harness.report.items import Item
from harness.report.wording import check_of, summary_of, title_of


def index_of(items: Sequence[Item], bugs: BugCatalog) -> list[dict[str, Any]]:
    return [{key: value for key, value in _entry(item, bugs).items() if value} for item in items]


def _entry(item: Item, bugs: BugCatalog) -> dict[str, Any]:
    record = item.record
    title, settings = title_of(record)
    outcome = "left over" if record.left_over else record.outcome.value
    return {
        "name": item.name,
        "title": title,
        "settings": settings,
        "summary": summary_of(item),
        "group": item.group.value,
        "outcome": "missing" if item.is_missing else outcome,
        "change": item.change and label_of(item.change),
        "regressed": is_regression(item.change),
        "bugs": bugs.places_of(record),
        "excused": bool(record.known),
        "environment": record.row,
        "backend": record.backend,
        "script": record.case.get("check") == "compare",
        "check": check_of(record),
        **{k: typed_path(str(record.case.get(k) or "")) for k in ("engine", "model", "precision")},
    }
