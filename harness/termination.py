"""Makes SIGTERM end the work as Ctrl-C does, so that ranks and folders are cleared away."""

import contextlib
import signal
import threading
from collections.abc import Iterator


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
