"""By how much a step's gradient was clipped, since clipping hides an error of scale."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from harness.emulated import races
from harness.judge.slices import local, plain

ELEMENTS_READ = 4096


class Clipping:
    def __init__(self) -> None:
        self._factors: list[float] = []
        self._is_measuring = False

    def add(self, factor: float) -> None:
        self._factors.append(factor)

    def take(self) -> float | None:
        """None unless the gradient was clipped just once."""
        factors, self._factors = self._factors, []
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
            self.add(_size(parameters) / before)


@races.unwatched()
def _size(parameters: Sequence[Tensor]) -> float:
    gradients = (plain(local(p.grad)) for p in parameters if p.grad is not None)
    dense = (gradient for gradient in gradients if not gradient.is_sparse)
    return sum(g.reshape(-1)[:ELEMENTS_READ].cpu().double().abs().sum().item() for g in dense)
