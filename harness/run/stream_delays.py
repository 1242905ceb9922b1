"""Holds back a GPU's side streams. A tiny model's work ends before a missing wait can show."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

# About a millisecond, which is many times what a tiny model's kernels take.
DELAY_CYCLES = 2_000_000


@contextlib.contextmanager
def side_streams(delayed: bool) -> Iterator[set[Any]]:
    """Yields those that are entered with `torch.cuda.stream`. Each entry may start with a delay."""
    entered: set[Any] = set()
    enter = torch.cuda.StreamContext.__enter__

    def enter_and_wait(context: Any) -> None:
        enter(context)
        if context.stream is not None and context.stream != torch.cuda.default_stream():
            entered.add(context.stream)
            if delayed:
                torch.cuda._sleep(DELAY_CYCLES)

    with mock.patch.object(torch.cuda.StreamContext, "__enter__", enter_and_wait):
        yield entered
