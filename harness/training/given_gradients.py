"""Copies the gradients that an engine's optimizer is given, as its step begins."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.emulated import races
from harness.engines.reader import StateReader
from harness.judge.slices import Region


@dataclass
class GivenGradients:
    values: dict[str, Tensor] = field(default_factory=dict)  # flat, unscaled and on the CPU
    # The shapes of the tensors that the optimizer held in the place of whole parameters.
    shards: dict[str, tuple[int, ...]] = field(default_factory=dict)
    device: torch.device | None = None  # on which it stepped


@contextlib.contextmanager
def given_gradients(
    reader: StateReader,
    regions: Mapping[str, Region],
    first_names: Mapping[str, str],
    recoverable: bool,
) -> Iterator[GivenGradients]:
    """Of these regions. A tensor's first counts, since one optimizer's step may call another's."""
    given = GivenGradients()

    @races.unwatched()
    def copy(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        divisor = divisor_of(optimizer, kwargs)
        if divisor != 1 and recoverable:  # only the momentum shows what its kernel makes of that
            return
        for name, (gradient, stepped_shape) in reader.gradients(optimizer).items():
            name = first_names.get(name, name)
            region, values, _ = gradient
            if name in given.values or region != regions.get(name) or len(values) != region.size:
                continue
            given.device = values.device
            values = values.to("cpu", copy=True)
            given.values[name] = values if divisor == 1 else values.float().div_(divisor)
            if stepped_shape != region.shape:
                given.shards[name] = stepped_shape

    with register_optimizer_step_pre_hook(copy):
        yield given


def divisor_of(optimizer: torch.optim.Optimizer, kwargs: Mapping[str, Any]) -> float:
    """A fused optimizer is told the loss scale, and unscales as it steps."""
    if factor := kwargs.get("grad_scale"):  # DeepSpeedCPUAdam multiplies by it
        return 1 / factor
    scales = (kwargs.get("div_scale"), getattr(optimizer, "grad_scale", None))
    return next((float(scale) for scale in scales if scale is not None and scale > 0), 1.0)
