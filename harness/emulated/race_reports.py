"""Puts into words each race that native/races.h finds, while its frames and tensors are there."""

import ctypes
import enum
import os
import sys
import threading
import traceback
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from harness.emulated import pinned_arrays, races
from harness.emulated.library import Place, native, ops, short_path
from harness.emulated.race import Access, Race
from harness.emulated.tensor_names import name_of
from harness.emulated.tracing import untraced

#: By a stream's id, the group whose NCCL stream it is.
nccl_streams: dict[int, str] = {}


class Kind(enum.IntEnum):
    """As in native/races.h."""

    UNORDERED = 0
    FREED_IN_USE = 1
    WRITTEN_TOO_EARLY = 2


class _Access(ctypes.Structure):
    """As in native/races.h."""

    _fields_ = (
        ("device", ctypes.c_int32),  # -1 for the host
        ("stream", ctypes.c_int32),
        ("time", ctypes.c_int64),
        ("op", ctypes.c_char_p),
        ("place", Place),
        ("writes", ctypes.c_bool),
    )

    @property
    def name(self) -> str:
        return str(self.op.decode()).removeprefix("aten::")

    @property
    def is_nccl(self) -> bool:
        return bool(self.stream < 0)

    @property
    def stream_name(self) -> str:
        if self.device < 0:
            return "the CPU"
        if self.stream == 0:
            return "the default stream"
        if self.is_nccl:
            return f"the NCCL stream of {nccl_streams.get(self.stream, 'a destroyed group')}"
        origin = native.origin_of_stream(self.stream)
        return f"the stream made at {origin[0]}" if origin else "the stream of a future's callback"

    def described(self, action: str = "") -> Access:
        action = action or f"{self.name} {'writes' if self.writes else 'reads'} it"
        if self.place.in_backward:
            action += " during the backward pass"
        function = os.fsdecode(self.place.function)
        return Access(action, self.place.file, self.place.line, function, self.stream_name)


def _unordered(first: _Access, second: _Access) -> Race:
    if second.device < 0:
        missing = "synchronize() on the copy's stream, or on an event recorded after the copy"
    elif first.is_nccl and second.is_nccl:
        missing = f"wait() on the handle of {first.name}, before {second.name} is called"
    elif first.is_nccl:
        missing = f"wait() on the handle of {first.name}, on the second access's stream"
    elif second.is_nccl:
        missing = f"wait_stream(the first access's stream) on the stream that calls {second.name}"
    else:
        missing = "wait_stream(the first access's stream) on the second access's stream"
    # A hash shows that it was written, but not where.
    unseen = "" if second.name else "code outside torch has written it, as was noticed"
    return Race(first.described(), second.described(unseen), missing)


def _freed_in_use(use: _Access, free: _Access, write: _Access, allocation: _Access) -> Race:
    if use.is_nccl:
        missing = (
            f"wait() on the handle of {use.name}, on the second access's stream, before the free"
        )
    else:
        missing = (
            "record_stream(the first access's stream) on the tensor, or a wait before the free"
        )
    made = allocation.described("it is allocated")
    reuse = write.described()
    story = f"it was allocated at {made.place}, and may go to a new tensor: {reuse}"
    return Race(use.described(), free.described("it is freed"), missing, story, (made, reuse))


def _written_too_early(allocation: _Access, write: _Access, use: _Access) -> Race:
    waiter = (
        f"the stream that calls {write.name}" if write.is_nccl else "the second access's stream"
    )
    missing = f"wait_stream(the first access's stream) on {waiter}, after the allocation"
    reuse = f"it may come from a freed tensor: {use.described()}"
    return Race(allocation.described("it is allocated"), write.described(), missing, reuse)


def _callers() -> tuple[str, ...]:
    """With the main thread's, which waits for the backward pass that autograd's thread runs."""
    # No local holds this function's own frame: the cycle would keep its callers' tensors alive.
    innermost = [sys._getframe(1)]
    if threading.current_thread() is not threading.main_thread():
        innermost.append(sys._current_frames()[threading.main_thread().ident or 0])
    codes = [frame.f_code for start in innermost for frame, _ in traceback.walk_stack(start)]
    return tuple(dict.fromkeys(f"{short_path(code.co_filename)}:{code.co_name}" for code in codes))


@untraced
def _report(kind: int, accesses: Any, storage: int | None, begin: int, end: int) -> None:
    first, second, third, fourth = accesses[:4]
    if kind == Kind.UNORDERED:
        race = _unordered(first, second)
    elif kind == Kind.FREED_IN_USE:
        race = _freed_in_use(first, second, third, fourth)
    else:
        race = _written_too_early(first, second, third)
    if kind != Kind.FREED_IN_USE:  # whose second access lies in the past
        race = replace(race, second=replace(race.second, callers=_callers()))
    # To name the tensor is slow, and `merged` keeps the first name.
    callers_seen = races.reported.setdefault(race.places, set())
    if race.second.callers in callers_seen:
        return
    storage = None if callers_seen else storage
    callers_seen.add(race.second.callers)
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)
    tensor = ""
    try:
        with races.unwatched():
            tensor = name_of(storage, begin, end) if storage else ""
    finally:  # the search meets objects of every kind, and must not cost the race
        races.log(replace(race, tensor=tensor, ranks=(rank,)))


def _note_save(storage: Any) -> None:
    """torch.save asks each storage for its device's name, and then reads it past all ops."""
    if storage.device.type == "cpu":
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        ops.host_used(whole, "torch.save")


_callback = ctypes.CFUNCTYPE(
    None, ctypes.c_int, ctypes.POINTER(_Access), ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
)(_report)


def install() -> None:
    native.report_races_to(_callback)
    torch.serialization.register_package(0, _note_save, lambda *_: None)
    pinned_arrays.install()
    races.start_afresh()
