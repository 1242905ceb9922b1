"""The documented ways to drive a step of DeepSpeedEngine."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from harness.case import Case, Options
from harness.workload.objective import Batch


def configured_accumulation(case: Case, options: Options) -> int:
    """Inside no_sync and coalesce_grad_reduction the engine counts no micro-batches."""
    return 1 if case.no_sync or options["boundary"] == "coalesced" else case.accumulate


def train_step(
    engine: Any,
    case: Case,
    options: Options,
    loss_of: Callable[[Batch], Tensor],
    micro_batches: Sequence[Batch],
) -> None:
    count = len(micro_batches)
    left_to_the_user = count // configured_accumulation(case, options)

    def accumulate(batch: Batch) -> None:
        loss = loss_of(batch)
        if options["backward"] == "undivided":
            engine.backward(loss / count, scale_wrt_gas=False)
        elif options["backward"] == "tensor":
            engine.scale(loss / left_to_the_user).backward()
        else:
            engine.backward(loss / left_to_the_user)

    if options["boundary"] == "coalesced":
        with engine.coalesce_grad_reduction():
            for batch in micro_batches:
                accumulate(batch)
    else:
        for number, batch in enumerate(micro_batches, 1):
            last = number == count
            if options["boundary"] == "manual":
                engine.set_gradient_accumulation_boundary(last)
            with engine.no_sync() if case.no_sync and not last else contextlib.nullcontext():
                accumulate(batch)
            if options["boundary"] == "counted" and not case.no_sync and not last:
                engine.step()  # only counts the micro-batch
    engine.step()
