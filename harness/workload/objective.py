"""The loss that every engine and every reference pass computes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Batch(NamedTuple):
    data: Any
    label: Any


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


class Objective:
    """A model's criterion, in fp32 or better, which remembers each loss that it computed.

    `weight` multiplies the loss. Checks use it to steer the size of a step's gradient.
    """

    def __init__(
        self, criterion: Callable[..., Tensor] | None, dtype: torch.dtype = torch.float32
    ) -> None:
        self._criterion = criterion
        self._dtype = dtype
        self._losses: list[Tensor] = []
        self.weight = 1.0

    def __call__(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        """Runs the model on one micro-batch and returns its mean loss."""
        if self._criterion is None:
            return self.of_output(model(batch.data, batch.label), batch.label)
        output = model(**batch.data) if isinstance(batch.data, Mapping) else model(batch.data)
        return self.of_output(output, batch.label)

    def of_output(self, output: Any, label: Any) -> Tensor:
        """The loss of an output, for pipelines, which run the model themselves."""
        output, label = cast_floats((output, label), self._dtype)
        loss = output if self._criterion is None else self._criterion(output, label)
        self._losses.append(loss.detach().clone())
        return loss * self.weight

    def take_losses(self) -> list[float]:
        """The unweighted losses since the last call."""
        losses, self._losses = self._losses, []
        return [loss.item() for loss in losses]
