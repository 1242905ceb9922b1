"""Fills new memory with NaN, so that an engine which reads its padding shows it every time."""

import contextlib
from collections.abc import Iterator

import torch

# In every floating-point dtype, an element of these bytes is a NaN.
NAN_BYTE = 0xFF


@contextlib.contextmanager
def unwritten_memory_as_nan() -> Iterator[None]:
    """torch's deterministic mode fills new tensors, but not a storage that is made larger."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    torch.UntypedStorage.resize_ = _resize_and_fill  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del torch.UntypedStorage.resize_
        torch.set_deterministic_debug_mode(mode)


def _resize_and_fill(self: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    written = self.nbytes()
    super(torch.UntypedStorage, self).resize_(size)
    if size > written:
        self[written:size].fill_(NAN_BYTE)
    return self
