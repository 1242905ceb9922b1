"""How a process ends: with its parent, and on SIGTERM as on Ctrl-C, clearing its work away."""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """A handler of the caller's own stays in place."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _interrupt(*_: object) -> None:
    # A second one, as from both a parent and the process group, would cut the clearing short.
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    prctl(_PR_SET_PDEATHSIG, by)


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
