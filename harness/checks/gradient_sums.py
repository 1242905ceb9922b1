"""Adds up gradients as autograd makes them, so that none waits in memory for the others."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.protocol import Tensors


class GradientSums:
    """Over micro-batches and then over ranks. Hooks hold this, so it holds no parameter."""

    def __init__(self, shapes: Mapping[str, torch.Size], device: torch.device) -> None:
        self._shapes = shapes
        self._sizes = [shape.numel() for shape in shapes.values()]
        self._device = device
        self.release()

    def start(self, extra: int) -> None:
        """`self.extra` is that many further numbers, which are summed over the ranks too."""
        elements = sum(self._sizes)
        self._wide = torch.zeros(elements + extra, dtype=torch.float64, device=self._device)
        self._narrow = torch.zeros(elements, dtype=torch.float32, device=self._device)
        self._totals, self._absolutes = self._by_name(self._wide), self._by_name(self._narrow)
        self.extra = self._wide[elements:]

    def add(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:  # as it is for an output that the loss does not use
            self._totals[name] += gradient
            self._absolutes[name] += gradient.to(torch.float32, copy=True).abs_()

    def sum_over_ranks(self, divisor: float) -> None:
        for work in [dist.all_reduce(sums, async_op=True) for sums in (self._wide, self._narrow)]:
            work.wait()
        self._wide /= divisor
        self._narrow /= divisor

    def largest_absolute(self) -> float:
        return self._narrow.max().item()

    def take(self) -> tuple[Tensors, Tensors]:
        """The sums of the gradients and of their absolute values, on the CPU."""
        sums = self._by_name(self._wide.cpu()), self._by_name(self._narrow.cpu())
        self.release()
        return sums

    def release(self) -> None:
        self._wide = self._narrow = self.extra = torch.empty(0)
        self._totals, self._absolutes = {}, {}

    def _by_name(self, flat: Tensor) -> Tensors:
        pieces = zip(self._shapes.items(), flat[: sum(self._sizes)].split(self._sizes), strict=True)
        return {name: piece.view(shape) for (name, shape), piece in pieces}
