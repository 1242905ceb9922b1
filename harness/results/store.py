"""A folder of results: one file a record, each written whole or not at all."""

import hashlib
import json
import os
import re
import uuid
from pathlib import Path

from harness.case import UsageError
from harness.results.record import FORMAT, Record

SUFFIX = ".result.json"
NAME_LENGTH = 100


class Store:
    def __init__(self, folder: Path) -> None:
        """Fails at once where it could not write later."""
        self.folder = folder.expanduser().absolute()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"results cannot be stored in {folder}: {error.strerror}") from None
        if not os.access(self.folder, os.W_OK):
            raise UsageError(f"results cannot be stored in {folder}: it is not writable")

    def put(self, record: Record) -> None:
        """Replaces an earlier record of the same test in the same row."""
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        partial.write_text(json.dumps(record.to_json(), separators=(",", ":")), encoding="utf-8")
        partial.replace(self._file_of(record))

    def remove(self, record: Record) -> None:
        self._file_of(record).unlink(missing_ok=True)

    def _file_of(self, record: Record) -> Path:
        digest = hashlib.sha256(json.dumps(record.key).encode()).hexdigest()[:16]
        readable = re.sub(r"[^A-Za-z0-9_-]+", "_", record.id)[:NAME_LENGTH]
        return self.folder / f"{readable}-{digest}{SUFFIX}"


def read_results(folder: Path) -> list[Record]:
    """From the folder and all below it. Of a test that several of them hold, the worst counts."""
    if not folder.expanduser().is_dir():
        raise UsageError(f"there is no folder {folder}")
    records: dict[tuple[str, str], Record] = {}
    for file in sorted(folder.expanduser().rglob(f"[!.]*{SUFFIX}")):
        record = _read(file)
        if record.key not in records or record.severity > records[record.key].severity:
            records[record.key] = record
    if not records:
        raise UsageError(f"{folder} holds no results; store them with --dist-results or --results")
    return [records[key] for key in sorted(records)]


def _read(file: Path) -> Record:
    try:
        stored = json.loads(file.read_bytes())
        version = stored["format"]
        if version == FORMAT:
            return Record.from_json(stored)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{file} is no whole result: {type(error).__name__}: {error}") from None
    raise UsageError(f"{file} has format {version}, and this shardcheck reads {FORMAT}: upgrade it")
