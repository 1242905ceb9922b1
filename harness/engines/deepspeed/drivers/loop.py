"""The documented ways to drive a step of DeepSpeedEngine."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from harness.case import Case, Options
from harness.workload.objective import Batch


def configured_accumulation(case: Case, options: Options) -> int:
    """Inside no_sync and coalesce_grad_reduction the engine counts no micro-batches."""
    uncounted = case.no_sync or options["boundary"] == "coalesced"
    return case.accumulate if options["tells_accumulation"] and not uncounted else 1


def train_step(
    engine: Any,
    case: Case,
    options: Options,
    loss_of: Callable[[Batch], Tensor],
    micro_batches: Sequence[Batch],
) -> None:
    count = len(micro_batches)
    left_to_the_user = count // configured_accumulation(case, options)
    losses: Iterator[Tensor] = map(loss_of, micro_batches)
    if options["forwards_first"]:
        losses = iter(list(losses))

    def accumulate() -> None:
        loss = next(losses)
        if options["backward"] == "undivided":
            engine.backward(loss / count, scale_wrt_gas=False)
        elif options["backward"] == "tensor":
            engine.scale(loss / left_to_the_user).backward()
        else:
            engine.backward(loss / left_to_the_user)

    if options["boundary"] == "coalesced":
        with engine.coalesce_grad_reduction():
            for _ in range(count):
                accumulate()
    else:
        for number in range(1, count + 1):
            last = number == count
            if options["boundary"] == "manual":
                engine.set_gradient_accumulation_boundary(last)
            with engine.no_sync() if case.no_sync and not last else contextlib.nullcontext():
                accumulate()
            if options["boundary"] == "counted" and left_to_the_user == 1 and not last:
                engine.step()  # only counts the micro-batch
    engine.step()
