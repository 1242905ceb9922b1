"""Fills new memory with NaN, so that an engine which reads its padding shows it every time."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from harness.emulated import races

# In every floating-point dtype, an element of these bytes is a NaN.
NAN_BYTE = 0xFF


@contextlib.contextmanager
def unwritten_memory_as_nan() -> Iterator[None]:
    """torch's deterministic mode fills new tensors, but not a storage that is made larger."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    resize = torch.UntypedStorage.resize_

    def resize_and_fill(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        written = storage.nbytes()
        resize(storage, size)
        if size > written:
            with races.unwatched():
                storage[written:size].fill_(NAN_BYTE)
        return storage

    try:
        with mock.patch.object(torch.UntypedStorage, "resize_", resize_and_fill):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
