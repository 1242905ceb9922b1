"""Collects the races that emulated GPUs find, and keeps shardcheck's own work out of them.

All of it may be called in any process, with or without emulated GPUs and torch.
"""

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.emulated.race import Race, merged

SWITCH = "SHARDCHECK_RACES"
#: The file that a process adds each race to as it finds it, since the process may yet be killed.
LOG = "SHARDCHECK_RACE_LOG"


def are_sought() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("0", "false", "no", "off")


def _native() -> Any:
    return getattr(sys.modules.get("harness.emulated.library"), "native", None)


def start_afresh() -> None:
    """For a process that runs one test after another, each of which must hear of its own races."""
    if native := _native():
        native.detect_races(are_sought())
        native.forget_reports()


def log(race: Race) -> None:
    if path := os.environ.get(LOG):
        with open(path, "a", encoding="utf-8", opener=_privately) as file:
            file.write(race.to_json() + "\n")
    else:
        print(f"shardcheck: {race}", file=sys.stderr, flush=True)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def read_log(path: Path) -> list[Race]:
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return merged(map(Race.from_json, lines))


@contextlib.contextmanager
def collected() -> Iterator[list[Race]]:
    """Fills the list, at its end, with the new races of this process and its children."""
    found: list[Race] = []
    path = Path(tempfile.gettempdir(), f"shardcheck-races-{secrets.token_hex(16)}")
    outer, os.environ[LOG] = os.environ.get(LOG, ""), str(path)
    try:
        yield found
    finally:
        os.environ[LOG] = outer
        found += read_log(path)
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """What this thread does in here raises no race, and its waits hide none."""
    native = _native()
    before = native and native.watch_thread(False)
    try:
        yield
    finally:
        if native:
            native.watch_thread(before)


@contextlib.contextmanager
def watching(is_watched: bool) -> Iterator[None]:
    """For all threads, and so for backward passes too."""
    native = _native()
    before = native and native.watch_process(is_watched)
    try:
        yield
    finally:
        if native:
            native.watch_process(before)
