"""Puts a process into a known state before a test."""

import functools
import gc
import random
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")


def seed_all(seed: int, cuda_deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch. ``cuda_deterministic`` also pins cuDNN's algorithms."""
    import numpy

    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    if cuda_deterministic:
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False


def clear_cache_before_run() -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Collect garbage, and release cached GPU memory and its peak figures, before each call."""

    def decorate(func: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(func)
        def with_clear_cache(*args: P.args, **kwargs: P.kwargs) -> T:
            gc.collect()
            # Otherwise there is nothing to clear, and asking would start CUDA in this process.
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            return func(*args, **kwargs)

        return with_clear_cache

    return decorate
