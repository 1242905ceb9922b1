"""A file in which a node says how it stands, and which shows that it is alive by changing."""

import contextlib
import math
import os
import time
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from harness.scripts.folder import write_whole

SECONDS_BETWEEN_BEATS = 0.5
POLL_SECONDS = 0.05
SILENT_SECONDS = 30.0  # after which a node counts as dead

T = TypeVar("T")


class Pulse(Generic[T]):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._beats = 0
        self._last: T | None = None
        self._written_at = -math.inf

    def beat(self, state: T) -> None:
        """To be called often. It writes if the state has changed, or if a beat is due."""
        now = time.monotonic()
        if state != self._last or now > self._written_at + SECONDS_BETWEEN_BEATS:
            self._beats += 1
            with contextlib.suppress(OSError):  # the others will notice the silence
                write_whole(self.path, msgspec.msgpack.encode((self._beats, state)))
                self._last, self._written_at = state, now


class Listener(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self.path, self._kind = path, kind
        self.state: T | None = None  # the latest that was read
        self.has_changed = False  # since it was first read, so its writer lived then
        self._beats: int | None = None
        self._changed_at = time.monotonic()

    def listen(self) -> T | None:
        # Under NFS, a file that is being replaced can be missing or stale for a moment.
        with contextlib.suppress(OSError, ValueError, TypeError, msgspec.MsgspecError):
            beats, state = msgspec.msgpack.decode(self.path.read_bytes())
            if beats != self._beats:
                self.state = msgspec.convert(state, self._kind)
                self.has_changed = self._beats is not None
                self._beats, self._changed_at = beats, time.monotonic()
        return self.state

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._changed_at

    @property
    def is_silent(self) -> bool:
        return self.silent_seconds > SILENT_SECONDS


def names_in(folder: Path) -> list[str]:
    """Listing a folder also makes an NFS client forget which files it has found missing there."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def silence_of(node: str) -> str:
    return f"{node} has died, or lost the shared folder: it was silent for {SILENT_SECONDS:g} s"
