"""Sizes of tensors and of their differences. What cannot be compared is infinitely far off."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping

import numpy
import torch
from torch import Tensor

from harness.judge.trace import Figure, Fit

Tensors = Mapping[str, Tensor]
Dtypes = Callable[[str], torch.dtype]  # by a tensor's name

# Larger tensors are measured piece by piece: a float64 copy of an embedding takes gigabytes.
PIECE_ELEMENTS = 2**21


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1).split(PIECE_ELEMENTS)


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


def fit(actual: Tensor | None, expected: Tensor) -> Fit:
    truth = norm(expected)
    if actual is None or actual.shape != expected.shape:
        return Fit(truth, math.nan, math.inf)
    pairs = list(zip(pieces(actual), pieces(expected), strict=True))
    product = sum(ours.double().dot(true.double()).item() for ours, true in pairs)
    factor = product / truth / truth if truth else 0.0
    rest = math.hypot(*(distance(ours, factor * true.double()) for ours, true in pairs))
    return Fit(truth, factor, rest)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return math.isfinite(total_norm(tensors))


def identical(actual: Tensor | None, expected: Tensor) -> bool:
    """The same shape and values, in whatever dtypes. A NaN matches a NaN in the same place."""
    if actual is None or actual.shape != expected.shape:
        return False
    if actual.numel() > PIECE_ELEMENTS:
        return all(map(identical, pieces(actual), pieces(expected)))
    if actual.dtype != expected.dtype:
        actual, expected = actual.double(), expected.double()
    return torch.equal(actual, expected) or bool(
        ((actual == expected) | (actual.isnan() & expected.isnan())).all()
    )


def exact(quantity: str, actual: Tensors, expected: Tensors, cause: str = "") -> list[Figure]:
    """Holds every expected tensor to be there, with no difference at all."""

    def figure(name: str) -> Figure:
        ours, true = actual.get(name), expected[name]
        if identical(ours, true):
            return Figure(quantity, name, 0.0, cause=cause)
        error = distance(ours, true) or math.inf
        return Figure(quantity, name, error, cause=cause, fit=fit(ours, true))

    return list(map(figure, expected))


def holds(quantity: str, tensor: str, condition: bool, cause: str) -> Figure:
    return Figure(quantity, tensor, float(not condition), cause=cause)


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
    return (tensor.double().nan_to_num(nan=math.pi) + 0.0).numpy()


def smallest_step(dtype: torch.dtype) -> float:
    """The spacing of a dtype's subnormal numbers: what rounding costs near zero."""
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps
