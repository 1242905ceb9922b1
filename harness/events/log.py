"""The event log: a folder in which each process appends to a file of its own. It needs no torch.

No file has two writers and nothing is locked, so ranks on several machines can share the folder.
A file is a series of frames, each an 8-byte little-endian length and then one event in MessagePack.
Its first event is `Opened`, which gives the format's version. A reader takes whole frames only, so
it can follow a run that is still going, or one that was killed in the middle of a write.
"""

import os
import secrets
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

FORMAT = 1
_LENGTH, _RANGE = struct.Struct("<Q"), struct.Struct("<3q")
_RANGE_CODE, _DTYPE_CODE = 1, 2  # of our MessagePack extension types

T = TypeVar("T")


class UnknownFormat(Exception):
    """The log was written by a release of shardcheck with another format."""


class Event(msgspec.Struct, tag=True, tag_field="kind", frozen=True, omit_defaults=True):
    """Something that happened on one rank. It is stored under the name of its class."""

    rank: int


class Opened(msgspec.Struct, frozen=True):
    format: int
    node: str  # as `RunFolder` names it
    pid: int


class Stopped(Event, frozen=True):
    """The rank has taken the steps that were asked for, and waits to be ended."""

    world_size: int
    first_step: int  # of its launch
    script: str  # the name of its file or its module


class Summary(msgspec.Struct, frozen=True):
    """The fields that tell how far a run has come. They can be decoded without torch."""

    kind: str
    rank: int
    step: int = 0
    is_skipped: bool = False


class Entry(NamedTuple):
    writer: Opened
    summary: Summary
    encoded: bytes


def encode(value: object) -> bytes:
    return _ENCODER.encode(value)


def decode(encoded: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(encoded, type=kind, ext_hook=_from_extension)


def for_the_owner(path: str, flags: int) -> int:
    """An opener for `open`. Weights and samples are nobody else's business."""
    return os.open(path, flags, 0o600)


class LogWriter:
    def __init__(self, folder: Path, node: str = "") -> None:
        self._folder, self._node = folder, node
        self._files: dict[int, Path] = {}  # by process, so that a forked rank gets its own

    def append(self, *events: Event) -> None:
        pid = os.getpid()
        frames: list[object] = list(events)
        if pid not in self._files:
            self._files[pid] = self._folder / f"{secrets.token_hex(8)}.events"
            frames.insert(0, Opened(format=FORMAT, node=self._node, pid=pid))
        with open(self._files[pid], "ab", opener=for_the_owner) as file:
            file.write(b"".join(_LENGTH.pack(len(frame)) + frame for frame in map(encode, frames)))


class LogReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._writers: dict[Path, Opened] = {}

    def read_new(self) -> Iterator[Entry]:
        """What was appended since the last call. Each process's events come in their order."""
        for path in sorted(self._folder.glob("*.events")):
            for frame in self._new_frames(path):
                if path not in self._writers:
                    self._writers[path] = _opened(frame)
                    continue
                try:
                    summary = decode(frame, Summary)
                except msgspec.DecodeError:  # a part of it has yet to arrive
                    self._offsets[path] -= _LENGTH.size + len(frame)
                    break
                yield Entry(self._writers[path], summary, frame)

    def _new_frames(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(self._offsets.get(path, 0))
            while len(prefix := file.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(prefix)
                frame = file.read(length)
                # Under NFS, what another machine is still writing can read as zeros.
                if len(frame) < length or not length:
                    return
                self._offsets[path] = file.tell()
                yield frame


def _opened(frame: bytes) -> Opened:
    version = msgspec.msgpack.decode(frame)["format"]
    if version != FORMAT:
        raise UnknownFormat(
            f"a rank wrote its events in format {version}, and this shardcheck reads format "
            f"{FORMAT}: install the same release for all ranks"
        )
    return decode(frame, Opened)


def _to_extension(value: object) -> msgspec.msgpack.Ext:
    if isinstance(value, range):
        return msgspec.msgpack.Ext(_RANGE_CODE, _RANGE.pack(value.start, value.stop, value.step))
    if isinstance(value, sys.modules["torch"].dtype):
        return msgspec.msgpack.Ext(_DTYPE_CODE, str(value).removeprefix("torch.").encode())
    raise NotImplementedError(f"an event cannot hold a {type(value).__name__}")


def _from_extension(code: int, data: memoryview) -> Any:
    if code == _RANGE_CODE:
        return range(*_RANGE.unpack(data))
    return getattr(sys.modules["torch"], str(data, "ascii"))


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_to_extension)
