"""Gives a heavy model's freed memory back to the system."""

import ctypes
import gc


def give_back_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which is most of a model's tensors."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
