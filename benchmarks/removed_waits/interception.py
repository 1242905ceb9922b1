"""On a rank, notes each wait that an engine makes, and leaves out those of one site."""

import copyreg
import functools
import json
import os
import sys
import threading
from abc import ABCMeta
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from benchmarks.removed_waits.sites import FSDP_SHIM, METHODS, Line, folder_of
from harness.engines.catalog import engine_class
from harness.engines.protocol import Engine, Job

_ENGINES = (
    *("torch/distributed/fsdp/", "torch/distributed/pipelining/"),
    *("deepspeed/", "colossalai/", "megatron/"),
)
# A frame whose "path:function" holds one of these only passes its caller's wait on.
_SHIMS = (
    *("/deepspeed/accelerator/", "/deepspeed/utils/nvtx.py", "/colossalai/accelerator/"),
    *("/torch/futures/", "/torch/distributed/distributed_c10d.py:wait", f":{FSDP_SHIM}"),
)


class Orders(NamedTuple):
    engine: str
    log: Path  # gets a row of JSON for each line that waits, and whether it does so directly
    removed: frozenset[Line] = frozenset()


_orders = Orders("", Path(os.devnull))
_logged: set[tuple[Line, bool]] = set()
_thread = threading.local()


@functools.cache
def _engine_file(path: str) -> str | None:
    for prefix in _ENGINES:
        if f"/{prefix}" in path:
            folder = folder_of(prefix.partition("/")[0])
            if Path(path).is_relative_to(folder / prefix):
                return str(Path(path).relative_to(folder))
    return None


def _caller_of(frame: FrameType) -> FrameType:
    caller = frame.f_back
    assert caller
    place = f"{caller.f_code.co_filename}:{caller.f_code.co_name}"
    return _caller_of(caller) if any(shim in place for shim in _SHIMS) else caller


def _log(frame: FrameType, is_direct: bool) -> Line | None:
    """Returns the frame's line, if it is an engine's."""
    if not (file := _engine_file(frame.f_code.co_filename)):
        return None
    line = Line(file, frame.f_lineno)
    if (line, is_direct) not in _logged:
        _logged.add((line, is_direct))
        with _orders.log.open("a", encoding="utf-8") as log:
            log.write(json.dumps([*line, is_direct]) + "\n")
    return line


def _is_removed(frame: FrameType) -> bool:
    line = _log(frame, is_direct=True)
    # A line that calls the `wait` of an engine's own handle has run too, but it is no site.
    while line and frame.f_code.co_name in METHODS:
        frame = _caller_of(frame)
        _log(frame, is_direct=False)
    return line in _orders.removed


def _intercept(owner: Any, name: str, instead: Callable[..., Any] = lambda *_, **__: None) -> None:
    from harness.emulated.library import native

    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_waiting", False) or not native.watches():
            return original(*args, **kwargs)
        if _is_removed(_caller_of(sys._getframe())):
            return instead(*args, **kwargs)
        _thread.is_waiting = True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.is_waiting = False

    setattr(owner, name, functools.wraps(original)(call))


def _hand_out_python_streams() -> None:
    """`torch.accelerator` gives streams of a C type, whose methods cannot be replaced."""
    original = torch.accelerator.current_stream

    def current_stream(device: Any = None) -> torch.Stream:
        if _engine_file(sys._getframe(1).f_code.co_filename):
            return torch.cuda.current_stream(device)
        return original(device)

    vars(torch.accelerator).update(current_stream=current_stream)


@functools.cache
def _install() -> None:
    from harness.emulated.library import native

    native.add_frame_rule(__file__.encode(), True)  # so that no race is placed in a wrapper
    for name in ("wait_stream", "wait_event", "synchronize"):
        _intercept(torch.cuda.Stream, name)
    for name in ("wait", "synchronize"):
        _intercept(torch.cuda.Event, name)
    _intercept(torch.cuda, "synchronize")
    _intercept(torch.accelerator, "synchronize")
    _intercept(torch.Tensor, "record_stream")
    _intercept(dist.Work, "wait", instead=lambda *_, **__: True)
    _intercept(torch.Future, "wait", instead=lambda future: future.value())
    _hand_out_python_streams()


class _InterceptedType(ABCMeta):
    orders: Orders


# So that a rank makes the class anew.
copyreg.pickle(_InterceptedType, lambda engine: (engine_under, (engine.orders,)))  # type: ignore[arg-type,return-value]


def engine_under(orders: Orders) -> type[Engine]:
    base: Any = engine_class(orders.engine)

    class Intercepted(base, metaclass=_InterceptedType):
        def __init__(self, job: Job) -> None:
            global _orders
            _orders = orders
            _logged.clear()
            _install()
            super().__init__(job)

    Intercepted.orders = orders
    return Intercepted
