"""Finds where an optimizer's shards lie in the model, from the values that it copied into them."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.engines.reader import Given, ModelReader, Span, gradients_in
from harness.judge.slices import Region, plain
from harness.judge.verdict import CannotJudge
from harness.workload.optimizer import OptimizerPlan

Shard = tuple[Tensor, Mapping[str, Any]]  # weights, and their state

# As the bits of a float32, this and the billion after it are ordinary numbers, unlike padding.
_FIRST_NUMBER = 0x30000000


class Place(NamedTuple):
    region: Region
    shard: int
    offset: int


def number_elements(model: nn.Module) -> None:
    first = _FIRST_NUMBER
    for parameter in model.parameters():
        numbers = torch.arange(first, first := first + parameter.numel(), dtype=torch.int32)
        plain(parameter).copy_(numbers.view(torch.float32).view(parameter.shape))


def places_in(shards: Sequence[Tensor], shapes: Mapping[str, Sequence[int]]) -> dict[str, Place]:
    """By parameter, in shards that were made from a model with numbered elements."""
    names = list(shapes)
    starts = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
    places: dict[str, Place] = {}
    for index, shard in enumerate(shards):
        values = plain(shard).flatten().to("cpu", torch.float32)
        numbers = values.view(torch.int32).long() - _FIRST_NUMBER
        offsets = ((numbers >= 0) & (numbers < starts[-1])).nonzero()[:, 0]
        while len(offsets):
            offset, first = int(offsets[0]), int(numbers[offsets[0]])
            which = bisect.bisect_right(starts, first) - 1
            run = numbers[offset : offset + starts[which + 1] - first]
            length = int((run == torch.arange(first, first + len(run))).cumprod(0).sum())
            if (name := names[which]) in places:
                raise CannotJudge(
                    f"this rank's part of {name} is not one run of its elements, so the adapter "
                    "needs a state reader of its own: see docs/adding-an-engine.md"
                )
            region = Region.whole(shapes[name]).part(first - starts[which], length)
            places[name] = Place(region, index, offset)
            offsets = offsets[offsets >= offset + length]
    return places


class TracedReader(ModelReader):
    def __init__(
        self,
        model: nn.Module,
        shards: Callable[[], list[Shard]],
        places: Mapping[str, Place],
        plan: OptimizerPlan,
    ) -> None:
        super().__init__(model, self)
        self._shards, self._places, self._plan = shards, places, plan

    @property
    def state(self) -> dict[Tensor, Mapping[str, Any]]:
        """As a torch optimizer's. An optimizer may replace its tensors at each step."""
        return dict(self._shards())

    def spans(self) -> Iterable[Span]:
        shards = self._shards()
        for name, (region, index, offset) in self._places.items():
            if self.parameters[name].requires_grad:
                yield Span(name, region, shards[index][0], offset)

    def gradients(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Given]:
        """Not a wrapper's or a subclass's, whose step has yet to reduce them."""
        is_plain = type(optimizer) is self._plan.optimizer_class
        return gradients_in(self.spans(), optimizer) if is_plain else {}
