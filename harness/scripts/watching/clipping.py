"""By how much a step's gradient was clipped, since clipping hides an error of scale."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness.emulated import races
from harness.judge.slices import local, plain

ELEMENTS_READ = 4096


class Clipping:
    def __init__(self) -> None:
        self._factors: list[float] = []
        self._clipped: set[int] = set()  # the ids of the parameters in the calls so far
        self._is_measuring = False

    def add(self, factor: float) -> None:
        self._factors.append(factor)

    def take(self) -> float | None:
        """None unless the gradient was clipped just once."""
        factors, self._factors, self._clipped = self._factors, [], set()
        return factors[0] if len(factors) == 1 else None

    @contextlib.contextmanager
    def measured(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """From the gradients themselves: the norm that is returned may need other ranks."""
        if self._is_measuring:
            yield
            return
        self._is_measuring, before = True, _size(parameters)
        try:
            yield
        finally:
            self._is_measuring = False
        if before > 0:
            factor = _size(parameters) / before
            if not self._continues(parameters, factor):
                self.add(factor)
            self._clipped.update(map(id, parameters))

    def _continues(self, parameters: Sequence[Tensor], factor: float) -> bool:
        """Gradients on several meshes, or in several stages, are scaled by a call for each."""
        if not self._clipped or not self._clipped.isdisjoint(map(id, parameters)):
            return False
        eps = max(torch.finfo(p.grad.dtype).eps for p in parameters if p.grad is not None)
        return math.isclose(factor, self._factors[-1], rel_tol=2 * eps)


@races.unwatched()
def _size(parameters: Sequence[Tensor]) -> float:
    gradients = (plain(local(p.grad)) for p in parameters if p.grad is not None)
    dense = (gradient for gradient in gradients if not gradient.is_sparse)
    return sum(g.reshape(-1)[:ELEMENTS_READ].cpu().double().abs().sum().item() for g in dense)
