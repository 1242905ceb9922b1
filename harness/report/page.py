"""Writes the page. Users' text reaches it only as JSON, which its scripts show as text."""

import base64
import gzip
import hashlib
import json
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from harness.report.bugs import BugCatalog
from harness.report.changes import Since
from harness.report.details import details_of
from harness.report.environments import environments_of
from harness.report.index import index_of
from harness.report.items import Item, items_of
from harness.report.verdict import verdict_of
from harness.results.files import write_whole
from harness.results.record import Record

# Each may use those before it.
SCRIPTS = (
    "dom",
    "data",
    "address",
    "filters",
    "list",
    "overview",
    "plot",
    "tensors",
    "case",
    "main",
)
# A browser unpacks one such batch for each case that is opened, and none before.
BATCH = 16


def write_page(records: Sequence[Record], file: Path, since: Since | None = None) -> None:
    items, bugs = items_of(records, since), BugCatalog()
    data = {
        "verdict": verdict_of(items, since),
        "environments": environments_of(records),
        "results": index_of(items, bugs),
        "bugs": bugs.cards,
        "batch": BATCH,
    }
    batches = (_packed(items[start : start + BATCH]) for start in range(0, len(items), BATCH))
    script = "\n".join(['"use strict";', *(_static(f"{name}.js") for name in SCRIPTS)])
    page = string.Template(_static("page.html")).substitute(
        style=_static("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=_json(data).replace("<", "\\u003c"),  # or a message could close the script element
        details="\n".join(f'<script type="text/plain">{batch}</script>' for batch in batches),
    )
    write_whole(file, page)


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _packed(items: Sequence[Item]) -> str:
    text = _json([details_of(item) for item in items])
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()
