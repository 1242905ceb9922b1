"""Sizes of tensors and of their differences. What cannot be compared is infinitely far off."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from harness.causes import Cause, as_cause
from harness.judge.slices import plain
from harness.judge.trace import Drift, Figure, Fit

Tensors = Mapping[str, Tensor]
Dtypes = Callable[[str], torch.dtype]  # by a tensor's name

# Larger tensors are measured piece by piece, so that their float64 copies stay in the cache.
PIECE_ELEMENTS = 2**16


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1).split(PIECE_ELEMENTS)


def copied(tensors: Tensors) -> dict[str, Tensor]:
    """On the CPU, and without autograd."""
    return {name: plain(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}


def rounded(tensors: Tensors, dtypes: Dtypes) -> dict[str, Tensor]:
    return {n: t.to(dtypes(n)) if t.is_floating_point() else t for n, t in tensors.items()}


def norm(tensor: Tensor) -> float:
    if tensor.numel() > PIECE_ELEMENTS:
        return total_norm(pieces(tensor))
    return torch.linalg.vector_norm(tensor.double()).item()


def total_norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*map(norm, tensors))


def distance(actual: Tensor | None, expected: Tensor) -> float:
    if actual is None or actual.shape != expected.shape:
        return math.inf
    if actual.numel() > PIECE_ELEMENTS:
        return math.hypot(*map(distance, pieces(actual), pieces(expected)))
    return norm(actual.double() - expected.double())


class Gap(NamedTuple):
    """Of a value from the truth, in sums that add up over slices."""

    squared: float  # |value - truth|^2
    cross: float  # (value - truth) . truth
    truth: float  # |truth|^2
    summed: float = 0.0  # value - truth, over all elements
    elements: float = 0

    @classmethod
    def of(cls, value: Tensor, truth: Tensor, factor: float = 1.0) -> "Gap":
        """From `factor` times the truth."""
        squared = cross = size = summed = 0.0
        for ours, true in zip(pieces(value), pieces(truth), strict=True):
            true = true.double() if factor == 1 else factor * true.double()
            gap = ours.double() - true
            squared += gap.dot(gap).item()
            cross += gap.dot(true).item()
            size += true.dot(true).item()
            summed += gap.sum().item()
        return cls(squared, cross, size, summed, truth.numel())

    @classmethod
    def total(cls, gaps: Iterable["Gap"]) -> "Gap":
        return cls(*map(sum, zip(*gaps, strict=True)))

    def distance(self, of_value: float = 1.0, of_truth: float = 1.0) -> float:
        """Between these multiples of the two."""
        rest = of_value - of_truth
        square = of_value**2 * self.squared + 2 * of_value * rest * self.cross
        return math.sqrt(abs(square + rest**2 * self.truth))

    def drift(self, elements: float | None = None) -> Drift:
        """`elements` are those of the whole tensor, if this is of a slice."""
        return Drift(
            self.cross, self.summed / math.sqrt(elements or self.elements or 1), self.truth
        )

    def fit(self) -> Fit:
        excess = self.cross / self.truth if self.truth else -1.0
        rest = math.sqrt(abs(self.squared - excess * self.cross))
        return Fit(math.sqrt(self.truth), 1 + excess, rest)


def fit(actual: Tensor | None, expected: Tensor) -> Fit:
    if actual is None or actual.shape != expected.shape:
        return Fit(norm(expected), math.nan, math.inf)
    return Gap.of(actual, expected).fit()


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(math.isfinite(end) for t in tensors if t.numel() for end in t.aminmax())


def is_packed(weights: Tensor) -> bool:
    """Whether they are quantized. FSDP has QLoRA keep its 4-bit codes in the bits of a float.

    Read as floats, such codes span the whole range, as no weights do.
    """
    if not weights.is_floating_point() or weights.element_size() == 1:
        return True
    return bool(weights.numel()) and not all(abs(end) < 1e4 for end in weights.aminmax())


def norm_rounding(tensor: Tensor, true: float) -> float:
    """By what share torch's fp32 norm is off the `true` one. On a CPU that grows with the size."""
    if not 0 < true < math.inf:
        return 0.0
    return abs(torch.linalg.vector_norm(tensor.float()).item() / true - 1)


def identical(actual: Tensor | None, expected: Tensor) -> bool:
    """The same shape and values, in whatever dtypes. A NaN matches a NaN in the same place."""
    if actual is None or actual.shape != expected.shape:
        return False
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return True
    if actual.numel() > PIECE_ELEMENTS:
        return all(map(identical, pieces(actual), pieces(expected)))
    if actual.dtype != expected.dtype:
        actual, expected = actual.double(), expected.double()
    return bool(((actual == expected) | (actual.isnan() & expected.isnan())).all())


def exact(
    quantity: str,
    actual: Tensors,
    expected: Tensors,
    cause: Cause | str | None = None,
    partial: Mapping[str, int] | None = None,
) -> list[Figure]:
    """Holds every expected tensor to be there, with no difference at all.

    `partial` has the replica of those that are slices.
    """
    diagnosis = as_cause(cause)

    def figure(name: str) -> Figure:
        ours, true, replica = actual.get(name), expected[name], (partial or {}).get(name)
        if identical(ours, true):
            error, fitted = 0.0, None if replica is None else Fit(norm(true), 1.0)
        else:
            error, fitted = distance(ours, true) or math.inf, fit(ours, true)
        return Figure(quantity, name, error, cause=diagnosis, fit=fitted, replica=replica)

    return list(map(figure, expected))


def holds(quantity: str, tensor: str, condition: bool, cause: Cause | str) -> Figure:
    """A yes or no. `cause` says what a no means, and may be plain text."""
    return Figure(quantity, tensor, float(not condition), cause=as_cause(cause))


def checksum(tensor: Tensor) -> int:
    value = 0
    for piece in pieces(tensor):
        value = zlib.crc32(_canonical(piece).data, value)
    return value


def checksums(tensors: Tensors) -> dict[str, int]:
    """`checksum` of each tensor, with the small ones sharing its steps."""
    small = {name: tensor for name, tensor in tensors.items() if tensor.numel() < 2**12}
    sums = {name: checksum(tensor) for name, tensor in tensors.items() if name not in small}
    if small:
        values = _canonical(torch.cat([tensor.reshape(-1) for tensor in small.values()]))
        edges = itertools.accumulate((tensor.numel() for tensor in small.values()), initial=0)
        for name, (start, end) in zip(small, itertools.pairwise(edges), strict=True):
            sums[name] = zlib.crc32(values[start:end].data)
    return sums


def _canonical(tensor: Tensor) -> numpy.ndarray:
    # NaNs differ in their payload bits, and adding zero makes -0.0 and 0.0 one value.
    return (tensor.float().nan_to_num(nan=math.pi) + 0.0).numpy()


def smallest_step(dtype: torch.dtype) -> float:
    """The spacing of a dtype's subnormal numbers: what rounding costs near zero."""
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps
