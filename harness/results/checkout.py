"""The git repository under test, as a result names it."""

import functools
import os
import subprocess
from dataclasses import replace
from pathlib import Path

from harness.case import repository_of
from harness.results.record import Record

GIT_TIMEOUT = 1800


def git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    # Set in a hook or a rebase, these would point every command at the user's own checkout.
    unset = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    return subprocess.run(
        ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *arguments],
        env=environment | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0"},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=GIT_TIMEOUT,
    )


class Checkout:
    """Read once, since a run tests what it imported at its start."""

    def __init__(self, *places: Path) -> None:
        self.top = repository_of(*places)

    def stamped(self, record: Record) -> Record:
        commit, uncommitted = self._state
        if not commit:
            return record
        return replace(record, repository=str(self.top), commit=commit, uncommitted=uncommitted)

    @functools.cached_property
    def _state(self) -> tuple[str, bool]:
        if self.top is None:
            return "", False
        try:
            head = git(self.top, "rev-parse", "--verify", "--quiet", "HEAD").stdout.strip()
            changes = git(self.top, "status", "--porcelain", "--untracked-files=no").stdout
        except FileNotFoundError:  # no git
            return "", False
        return head, bool(changes)
