"""Remembers what ran in place of a GPU's or a library's own code, so that each result can say so.

It may be called in any process, with or without emulated GPUs and torch.
"""

import contextlib
from collections.abc import Iterator

from harness import notes
from harness.emulated import logs

LOG = "SHARDCHECK_STAND_IN_LOG"

_in_use: list[str] = []


def note(name: str) -> None:
    """The name completes "stand-ins for ...", as in "CUDA graphs, by running their ops again"."""
    if name not in _in_use:
        _in_use.append(name)
        notes.add("stand_in", name)
        logs.append(LOG, name)


def in_use() -> tuple[str, ...]:
    """Those of this process."""
    return tuple(_in_use)


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Fills the list, at its end, with the new stand-ins of this process and its children."""
    names: list[str] = []
    with logs.opened(LOG) as path:
        try:
            yield names
        finally:
            names += dict.fromkeys(logs.lines(path))
