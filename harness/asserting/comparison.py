"""One tensor against its truth, by the tolerance of each of its elements."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from harness.asserting.rounding import gap_between
from harness.judge.decide import NOISE_MARGIN
from harness.judge.tensors import norm

# By a multiple of their own tolerance, the share of the elements that may pass it by chance.
STRAY_SHARES, STRAYS = {1: 1 / 32, 3: 1 / 512}, 2
# A truth so far below its noise is zero but for float64's own rounding: nothing can be missing.
NOTHING = 1e-6
LEAST_PART = 16


class Size(NamedTuple):
    error: float
    bound: float
    of: str = ""  # where this is not the norm over the whole tensor

    @property
    def excess(self) -> float:
        return self.error / self.bound if self.bound else math.inf if self.error else 0.0


@dataclass(frozen=True)
class Comparison:
    actual: Tensor
    truth: Tensor
    tolerance: Tensor

    @functools.cached_property
    def errors(self) -> Tensor:
        return gap_between(self.actual, self.truth)

    @functools.cached_property
    def size(self) -> Size:
        """In norm, unless only another view shows the fault."""
        whole = Size(norm(self.errors), norm(self.tolerance))
        return next((size for size in (whole, *self._by_element()) if size.excess > 1), whole)

    @property
    def agrees(self) -> bool:
        return self.size.excess <= 1

    @property
    def hides_a_missing_result(self) -> bool:
        finite = self.truth.nan_to_num(0, 0, 0)
        is_nothing = norm(finite) <= NOTHING * norm(self.tolerance)
        return not is_nothing and Comparison(0 * finite, finite, self.tolerance).agrees

    def parts(self, count: int) -> Iterator[tuple[str, Size]]:
        """Of as many runs of its elements, if each is long enough to have a steady error."""
        elements = self.errors.numel()
        if count < 2 or not self.agrees or elements < count * LEAST_PART:
            yield "", self.size
            return
        for part in range(count):
            run = slice(part * elements // count, (part + 1) * elements // count)
            norms = (norm(each.flatten()[run]) for each in (self.errors, self.tolerance))
            yield f" (elements {run.start} to {run.stop - 1})", Size(next(norms), next(norms))

    def _by_element(self) -> Iterator[Size]:
        """A norm misses a few wrong elements, and a small change that large elements round away."""
        errors, tolerance = self.errors.flatten(), self.tolerance.flatten()
        if not len(errors):
            return
        yield Size(errors.max().item(), NOISE_MARGIN * tolerance.max().item(), "in one element")
        for multiple, share in STRAY_SHARES.items():
            beyond = (errors > multiple * tolerance).nonzero()[:, 0]
            if len(beyond) > STRAYS + share * len(errors):
                of = f"in {len(beyond)} of its {len(errors)} elements"
                yield Size(norm(errors[beyond]), multiple * norm(tolerance[beyond]), of)
