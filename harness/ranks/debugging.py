"""Lends the parent's terminal to the debugger of one rank."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from harness.ranks.config import settings


@contextmanager
def debugger(rank: int, parent: int) -> Iterator[None]:
    """`breakpoint()` and an uncaught exception stop the chosen rank, and no other."""
    if settings.debug_rank != rank:
        sys.breakpointhook = _refuse if settings.debug_rank is None else lambda *_, **__: None
        yield
        return
    import pdb

    with ExitStack() as files:
        reading = files.enter_context(open(f"/proc/{parent}/fd/0"))
        writing = files.enter_context(open(f"/proc/{parent}/fd/1", "a", buffering=1))
        session = pdb.Pdb(stdin=reading, stdout=writing, nosigint=True)
        session.prompt = f"(Pdb, rank {rank}) "
        sys.breakpointhook = lambda *_, **__: session.set_trace(sys._getframe(1))
        try:
            yield
        except Exception as error:
            print(f"rank {rank} raised {error!r}", file=writing)
            session.reset()
            session.interaction(None, error.__traceback__)
            raise


def _refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("a rank has no terminal for breakpoint(): run pytest -s --dist-debug=RANK")
