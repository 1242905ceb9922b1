"""Adds up the gradients of the slices that this rank judges, as they arrive."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from harness.collectives.messages import summed
from harness.judge.tensors import Tensors, distance, norm, pieces


class GradientSums:
    def __init__(self, sizes: Mapping[str, int], dtype: torch.dtype) -> None:
        self._sizes, self._dtype = sizes, dtype
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, values: Tensor, absolute: bool = False, divisor: float = 1) -> None:
        """Each term is rounded to the sums' dtype first."""
        is_first = name not in self._sums
        if is_first:
            self._sums[name] = torch.empty(self._sizes[name], dtype=self._dtype)
        for total, term in zip(pieces(self._sums[name]), pieces(values), strict=True):
            term = term.to(self._dtype)
            term = term.abs() if absolute else term
            term = term if divisor == 1 else term / divisor
            (total.copy_ if is_first else total.add_)(term)

    @property
    def names(self) -> set[str]:
        """Of the tensors that got a gradient."""
        return set(self._sums)

    def move_to(self, other: "GradientSums") -> None:
        while self._sums:
            name, total = self._sums.popitem()
            if name in other._sums:
                other.add(name, total)
            else:
                other._sums[name] = total.to(other._dtype)

    def take(self, divisor: float, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Zeros for a tensor that got no gradient."""
        dtype, sums = dtype or self._dtype, self._sums
        return {
            name: sums.pop(name).to(dtype).div_(divisor)
            if name in sums
            else torch.zeros(size, dtype=dtype)
            for name, size in self._sizes.items()
        }


def distances(ours: Tensors, theirs: Tensors) -> dict[str, float]:
    """Between whole tensors, from the slices that each rank judges. All ranks must call this."""
    squares = summed({name: [distance(ours[name], theirs[name]) ** 2] for name in ours})
    return {name: math.sqrt(square) for name, (square,) in squares.items()}


def whole_norms(gradients: Tensors) -> dict[str, float]:
    squares = summed({name: [norm(gradient) ** 2] for name, gradient in gradients.items()})
    return {name: math.sqrt(square) for name, (square,) in squares.items()}
