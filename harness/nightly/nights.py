"""The folder of each night's results, and the night before it."""

import json
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from harness.case import UsageError
from harness.masking import masked
from harness.results.files import write_whole
from harness.results.record import WHOLE_ROW, WHOLE_RUN, Record
from harness.results.store import read_results

FORMAT = 1  # of the mark that a row has ended
_ENDED = "ended.json"


class Night:
    def __init__(self, home: Path, selection: Sequence[str]) -> None:
        """`selection` is what decides which tests run. Only nights alike in it are compared."""
        self._nights = home / "results"
        self._stamp = masked(json.dumps({"format": FORMAT, "selection": list(selection)}))
        self.folder = (
            self._nights / datetime.now(timezone.utc).strftime("%Y-%m-%dT%H-%M-%S.%f")[:-3]
        )
        if not home.exists():
            write_whole(home / ".gitignore", "*\n")
        try:
            self.folder.mkdir(parents=True)
            (home / "latest").unlink(missing_ok=True)
            (home / "latest").symlink_to(self.folder.relative_to(home))
        except OSError as error:
            raise UsageError(f"{error.filename} cannot be written: {error.strerror}") from None

    def end(self, row: str) -> None:
        write_whole(self.folder / row / _ENDED, self._stamp)

    def night_before(self, row: str) -> list[Record]:
        """Of the last night in which the row ran to its end."""
        for ended in sorted(self._nights.glob(f"*/{row}/{_ENDED}"), reverse=True):
            if ended.parents[1] != self.folder and masked(ended.read_text()) == self._stamp:
                records = read_results(ended.parent)
                if not any(record.id.startswith((WHOLE_ROW, WHOLE_RUN)) for record in records):
                    return records
        return []
