"""Muon as it is published, on whole tensors: what an engine's own Muon is held to."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.workload.optimizer import MOMENTUM, Momentum, OptimizerPlan

LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
# How many of the five iterations share each Gram matrix. The sum is the same, the rounding is not.
STRETCHES = {"standard": (1, 1, 1, 1, 1), "gram": (2, 3)}
RATE_FACTOR = 4  # of Muon's rate over Adam's, so that one taken for the other shows
# A few singular values carry most of the rounding, so one draw of it would often be too small.
DRAWS = 8


@dataclass(frozen=True)
class NewtonSchulz:
    method: str
    held_in: torch.dtype  # the coarsest dtype that the momentum passes through
    iterates_in: torch.dtype

    @property
    def eps(self) -> float:
        return max(torch.finfo(dtype).eps for dtype in (self.held_in, self.iterates_in))

    def __call__(self, direction: Tensor) -> Tensor:
        matrix = _as_matrix(direction)
        rows, columns = matrix.shape[-2:]
        wide = matrix.mT if rows > columns else matrix
        wide = wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-7)
        wide = wide.to(self.held_in).to(self.iterates_in)
        for iterations in STRETCHES["standard" if rows == columns else self.method]:
            gram = wide @ wide.mT
            product = torch.eye(min(rows, columns)).to(gram)
            for _ in range(iterations):
                higher = CUBIC * gram + QUINTIC * gram @ gram
                product, gram = (LINEAR * each + higher @ each for each in (product, gram))
                gram = LINEAR * gram + higher @ gram
            wide = product @ wide
        matrix = (wide.mT if rows > columns else wide).to(direction.dtype)
        return math.sqrt(max(1, rows / columns)) * matrix.reshape(direction.shape)


def _as_matrix(tensor: Tensor) -> Tensor:
    """A convolution's filters are rows, and three dimensions a stack of matrices."""
    return tensor.flatten(1) if tensor.ndim == 4 else tensor


def _determined(moves: Tensor, direction: Tensor, eps: float) -> Tensor:
    """Less what lies outside both the rows and the columns that the direction spans.

    There the step is only rounding, blown up.
    """
    matrix = _as_matrix(direction).to(moves).nan_to_num(0.0, 0.0, 0.0)
    left, sizes, right = torch.linalg.svd(matrix, full_matrices=False)
    rounding = eps * sum(length**-0.5 for length in matrix.shape[-2:])
    spanned = sizes > rounding * sizes.norm(dim=-1, keepdim=True)
    left, right = left * spanned[..., None, :], right * spanned[..., None]
    outside = moves.reshape(-1, *matrix.shape)
    outside = outside - left @ (left.mT @ outside)
    outside = outside - outside @ right.mT @ right
    return moves - outside.reshape(moves.shape)


class Muon(torch.optim.Adam):
    """Adam steps the groups that have no `orthogonalize`."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if "orthogonalize" in group):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                ahead = weight.grad.lerp(mean.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                weight *= 1 - group["lr"] * group["weight_decay"]
                weight -= group["lr"] * group["orthogonalize"](ahead)
                weight.grad = None
                self._last[weight] = ahead, group
        return super().step()

    @functools.cached_property
    def _last(self) -> dict[Tensor, tuple[Tensor, dict[str, Any]]]:
        return {}

    def comparable(self, weight: Tensor, *moves: Tensor) -> list[Tensor]:
        """What its last step determines of these moves, the first of which is its own.

        Further ones follow, which it could have made had it rounded otherwise.
        """
        if weight not in self._last:
            return list(moves)
        direction, group = self._last.pop(weight)
        orthogonalize, draw = group["orthogonalize"], torch.Generator().manual_seed(0)
        eps, taken, further = orthogonalize.eps, orthogonalize(direction), []
        for _ in range(DRAWS):
            shares = torch.empty(direction.shape).uniform_(1 - eps, 1 + eps, generator=draw)
            change = taken - orthogonalize(direction * shares.to(direction))
            further.append(moves[0] + group["lr"] * change.to(moves[0]))
        return list(_determined(torch.stack([*moves, *further]), direction, eps))

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)  # Adam's expects a count in every state


@dataclass(frozen=True)
class MuonPlan(OptimizerPlan):
    """`kind` is the Adam that steps all but the `matrices`."""

    matrices: frozenset[str]
    orthogonalize: NewtonSchulz

    is_replayed = True
    rounds_otherwise = True

    def momentum_of(self, name: str) -> Momentum | None:
        return Momentum(MOMENTUM, self.orthogonalize.held_in) if name in self.matrices else None

    def build(self, named_parameters: Iterable[tuple[str, Tensor]]) -> torch.optim.Optimizer:
        parameters = dict(named_parameters)
        own = {"lr": RATE_FACTOR * self.lr, "orthogonalize": self.orthogonalize}
        groups = self.groups((n, p) for n, p in parameters.items() if n not in self.matrices)
        matrices = self.groups((n, p) for n, p in parameters.items() if n in self.matrices)
        groups += [group | own for group in matrices]
        return Muon(groups, **self.defaults, decoupled_weight_decay=self.kind == "adamw")
