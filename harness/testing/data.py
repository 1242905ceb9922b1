"""A data loader for tests that make up their batches."""

from collections.abc import Callable
from typing import Any


class DummyDataloader:
    """Yields ``data_gen_fn()``, ``length`` times an epoch."""

    def __init__(self, data_gen_fn: Callable[[], Any], length: int = 10) -> None:
        self.data_gen_fn = data_gen_fn
        self.length = length
        self.step = 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> "DummyDataloader":
        self.step = 0
        return self

    def __next__(self) -> Any:
        if self.step >= self.length:
            raise StopIteration
        self.step += 1
        return self.data_gen_fn()
