"""Writes the page. Users' text reaches it only as JSON, which its script shows as text."""

import base64
import gzip
import hashlib
import json
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from harness.case import typed_path
from harness.results.files import write_whole
from harness.results.record import Record


def write_page(records: Sequence[Record], file: Path) -> None:
    template, style, script = (
        (resources.files(__package__) / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    data = json.dumps(list(map(_entry, records)), separators=(",", ":"))
    page = string.Template(template).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # or a message could close the script element
    )
    write_whole(file, page)


def _entry(record: Record) -> dict[str, Any]:
    entry: dict[str, Any] = record.to_json() | {"left_over": record.left_over}
    entry["case"] = {k: record.case.get(k) for k in ("engine", "model", "check", "precision")}
    entry["case"]["model"] = entry["case"]["model"] and typed_path(entry["case"]["model"])
    # Nine tenths of a page are these, and only one case's are looked at at a time.
    if entry.pop("measures"):
        short = [[*m[:3], f"{m.error:.3g}", f"{m.bound:.3g}"] for m in record.measures]
        text = json.dumps(short, separators=(",", ":"))
        entry["measures"] = base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()
    return entry
