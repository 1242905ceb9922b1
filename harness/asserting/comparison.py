"""One tensor against its truth, by the tolerance of each of its elements."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from harness.asserting.rounding import gap_between
from harness.judge.tensors import norm
from harness.judge.trace import NOISE_MARGIN

# By a multiple of their own tolerance, the share of the elements that may pass it by chance.
STRAY_SHARES, STRAYS = {1: 1 / 32, 3: 1 / 512}, 2
# A truth so far below its noise is zero but for float64's own rounding: nothing can be missing.
NOTHING = 1e-6
LEAST_PART, LEAST_SLICE = 16, 4


class Size(NamedTuple):
    error: float
    bound: float
    of: str = ""  # where this is not the norm over the whole tensor

    @property
    def excess(self) -> float:
        return self.error / self.bound if self.bound else math.inf if self.error else 0.0


@dataclass(frozen=True)
class TensorComparison:
    actual: Tensor
    truth: Tensor
    tolerance: Tensor
    # From more shakes. Without it, no element or slice is judged by itself.
    thorough_tolerance: Tensor | None = None

    @functools.cached_property
    def errors(self) -> Tensor:
        return gap_between(self.actual, self.truth)

    @functools.cached_property
    def size(self) -> Size:
        """In norm, unless only another view shows the fault."""
        whole = Size(norm(self.errors), norm(self.tolerance))
        sizes = [whole, *self._by_element()]
        if self.thorough_tolerance is not None:
            sizes += self._local_faults(self.thorough_tolerance)
        return next((size for size in sizes if size.excess > 1), whole)

    @property
    def agrees(self) -> bool:
        return self.size.excess <= 1

    @property
    def may_have_a_local_fault(self) -> bool:
        """Only a thorough tolerance can tell it from rounding at a kink."""
        return any(self._local_faults(self.tolerance))

    @property
    def is_nothing(self) -> bool:
        return norm(self.truth.nan_to_num(0, 0, 0)) <= NOTHING * norm(self.tolerance)

    @property
    def hides_a_missing_result(self) -> bool:
        finite = self.truth.nan_to_num(0, 0, 0)
        return not self.is_nothing and TensorComparison(0 * finite, finite, self.tolerance).agrees

    @property
    def caught(self) -> float:
        """Any further error beyond this share of the truth's norm fails, whatever its direction."""
        return (norm(self.tolerance) + norm(self.errors)) / norm(self.truth.nan_to_num(0, 0, 0))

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

    def _local_faults(self, tolerance: Tensor) -> Iterator[Size]:
        """Slices and elements, each by its own tolerance, so that large ones hide no others.

        A tolerance may be small by chance. So an element must also pass
        the tensor's median tolerance, and a slice must be wrong in most of its elements.
        """
        counts = self.truth.isfinite() & (self.truth != 0)
        is_beyond = self.errors > NOISE_MARGIN * tolerance
        if not is_beyond.any():
            return
        for dimension, length in enumerate(self.errors.shape):
            beyond, counted = (
                each.movedim(dimension, 0).reshape(length, -1).sum(1)
                for each in (is_beyond & counts, counts)
            )
            for index in ((beyond >= LEAST_SLICE) & (2 * beyond > counted)).nonzero()[:1, 0]:
                wrong = is_beyond.select(dimension, int(index))
                error, bound = (
                    norm(each.select(dimension, int(index))[wrong])
                    for each in (self.errors, tolerance)
                )
                yield Size(error, NOISE_MARGIN * bound, f"at {index} of dimension {dimension}")
        typical = tolerance[counts].median() if counts.any() else tolerance.max()
        bounds = NOISE_MARGIN * tolerance.maximum(typical)
        if (is_wrong := self.errors > bounds).any():
            first = is_wrong.nonzero()[0].tolist()
            of = f"in {int(is_wrong.sum())} of its {is_wrong.numel()} elements, first at {first}"
            yield Size(norm(self.errors[is_wrong]), norm(bounds[is_wrong]), of)
