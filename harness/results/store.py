"""A folder of results: in it a folder for each run, and in that a file for each record."""

import hashlib
import json
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.case import UsageError
from harness.results.arrays import read_arrays
from harness.results.checkout import Checkout
from harness.results.files import write_whole
from harness.results.latest import latest, merged
from harness.results.migration import migrated
from harness.results.record import FORMAT, Record, Standing
from harness.results.run import Run

SUFFIX = ".result.json"
NAME_LENGTH = 100


class Store:
    """Where one run writes. It touches no other run's files."""

    def __init__(self, folder: Path, run: Run, tested: Sequence[Path] = ()) -> None:
        """Fails at once where it could not write later.

        The repository under test is that of the first of `tested` to lie in one, or else this one.
        """
        self.run = run
        self.checkout = Checkout(*tested, Path.cwd())
        self.folder = folder.expanduser().absolute() / run.id
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"results cannot be stored in {folder}: {error.strerror}") from None
        if not os.access(self.folder.parent, os.W_OK):
            raise UsageError(f"results cannot be stored in {folder}: it is not writable")

    def put(self, record: Record, test: str = "") -> None:
        """Replaces this run's earlier record of it. Several tests may each check the same case."""
        record = record.without_secrets()
        record = self.checkout.stamped(replace(record, run=self.run, host=platform.node()))
        text = json.dumps(record.to_json(), separators=(",", ":"))
        write_whole(self._file_of(record, test), text)

    def remove(self, record: Record) -> None:
        self._file_of(record.without_secrets()).unlink(missing_ok=True)

    def records(self) -> Iterator[Record]:
        return map(_read, self.folder.glob(f"*{SUFFIX}"))

    def _file_of(self, record: Record, test: str = "") -> Path:
        identity = json.dumps([self.run.id, *record.key, record.backend, test])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        readable = re.sub(r"[^A-Za-z0-9_-]+", "_", record.id)[:NAME_LENGTH]
        return self.folder / f"{readable}-{digest}{SUFFIX}"


def read_results(folder: Path) -> list[Record]:
    """From the folder and all below it. A file that cannot be read gives a `damaged` record."""
    if not folder.expanduser().is_dir():
        raise UsageError(f"there is no folder {folder}")
    damaged: list[Record] = []
    by_folder: defaultdict[Path, list[Record]] = defaultdict(list)

    def unlisted(error: OSError) -> None:
        damaged.append(_damaged(error.filename, f"it cannot be listed: {error.strerror}"))

    for parent, _, names in sorted(os.walk(folder.expanduser().absolute(), onerror=unlisted)):
        arrays = read_arrays(Path(parent))
        for name in sorted(names):
            if name.endswith(SUFFIX) and not name.startswith("."):
                record = _read(file := Path(parent, name))
                record = replace(record, run=replace(record.run, arrays=arrays))
                home = file.parents[file.parent.name == record.run.id != ""]
                (damaged if record.is_damaged else by_folder[home]).append(record)
    if not by_folder and not damaged:
        raise UsageError(f"{folder} holds no results; store them with --dist-results or --results")
    return merged(map(latest, by_folder.values())) + damaged


def _read(file: Path) -> Record:
    try:
        stored = json.loads(file.read_bytes())
        version = stored["format"]
        if version in range(1, FORMAT + 1):
            # Earlier releases stored secrets. Masked, their ids are those of today's results.
            return Record.from_json(migrated(stored)).without_secrets()
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        return _damaged(file, f"it is no whole result: {type(error).__name__}: {error}")
    return _damaged(file, f"it has format {version}; this shardcheck reads up to {FORMAT}")


def _damaged(path: Path | str, why: str) -> Record:
    return Record(id=str(path), outcome=Standing.DAMAGED, message=why).without_secrets()
