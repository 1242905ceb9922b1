"""What the page needs of a result only once it is opened."""

from collections.abc import Sequence
from typing import Any

from harness.judge.verdict import Measure
from harness.report.changes import described
from harness.report.environments import facts_of
from harness.report.faults import faults_of, is_wrong
from harness.report.items import Item
from harness.report.wording import headline_of


def details_of(item: Item) -> dict[str, Any]:
    record = item.record
    common = {
        "id": record.id,
        "command": record.command,
        "change": item.change and described(item.change),
        "facts": facts_of(record),
    }
    if item.is_missing:  # the rest would be read as this run's
        return common
    return common | {
        "message": record.message,
        "faults": [f.to_json() | {"headline": headline_of(f)} for f in faults_of(record)],
        "module": record.first_module,
        "doubts": record.doubts,
        "measures": _columns(record.measures),
    }


def _columns(measures: Sequence[Measure]) -> dict[str, Any] | None:
    """They are most of a page. Like values side by side compress best."""
    if not measures:
        return None
    quantities, tensors, steps, errors, bounds = zip(*measures, strict=True)
    names = {name: place for place, name in enumerate(dict.fromkeys(quantities + tensors))}
    return {
        "names": list(names),
        "quantity": [names[name] for name in quantities],
        "tensor": [names[name] for name in tensors],
        "step": steps,
        "error": " ".join(map("{:.3g}".format, errors)),
        "bound": " ".join(map("{:.3g}".format, bounds)),
        # Decided before rounding, which can make an error equal to its bound.
        "wrong": [place for place, measure in enumerate(measures) if is_wrong(measure)],
    }
