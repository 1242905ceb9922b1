"""The part of a tensor that one rank holds, and where in the whole it lies."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Region(NamedTuple):
    """Of a tensor of `shape`: what `cuts` leave is flattened, and `span` is taken of that."""

    shape: tuple[int, ...]
    span: range
    cuts: tuple[tuple[int, tuple[range, ...]], ...] = ()  # the indices kept, by dimension
    transposed: bool = False  # what the cuts leave of a matrix is flattened column by column

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls(tuple(shape), range(math.prod(shape)))

    @classmethod
    def box(cls, shape: Sequence[int], kept: Mapping[int, Sequence[range]]) -> "Region":
        """`kept` has the indices along each dimension that is cut. Padding past it is dropped."""
        inside = {d: tuple(range(shape[d])[r.start : r.stop] for r in kept[d]) for d in kept}
        sizes = [sum(map(len, inside[d])) if d in kept else size for d, size in enumerate(shape)]
        cuts = tuple((d, inside[d]) for d in sorted(kept) if sizes[d] < shape[d])
        if [(d, len(ranges)) for d, ranges in cuts] != [(0, 1)]:
            return cls(tuple(shape), range(math.prod(sizes)), cuts)
        return cls.whole(shape).part(inside[0][0].start * math.prod(shape[1:]), math.prod(sizes))

    def part(self, start: int, length: int) -> "Region":
        """A run of its elements. Padding past its end is dropped."""
        return self._replace(span=self.span[start : start + length])

    @property
    def size(self) -> int:
        return len(self.span)

    @property
    def is_whole(self) -> bool:
        """All of it, and in its own order."""
        return len(self.span) == math.prod(self.shape) and not (self.cuts or self.transposed)

    def of(self, whole: Tensor) -> Tensor:
        """Its elements, flat."""
        for dimension, ranges in self.cuts:
            whole = whole.index_select(dimension, _indices(ranges, whole))
        flat = (whole.t() if self.transposed else whole).reshape(-1)
        return flat if len(self.span) == len(flat) else flat[self.span.start : self.span.stop]

    def put(self, whole: Tensor, values: Tensor) -> None:
        if not self.cuts:
            laid_out = whole.t().contiguous() if self.transposed else whole
            laid_out.view(-1)[self.span.start : self.span.stop] = values
            if self.transposed:
                whole.copy_(laid_out.t())
            return
        dimension, index = self.cuts[0][0], _indices(self.cuts[0][1], whole)
        inner = whole.index_select(dimension, index)
        self._replace(cuts=self.cuts[1:]).put(inner, values)
        whole.index_copy_(dimension, index, inner)


@functools.lru_cache(maxsize=4096)
def left_out(regions: tuple[Region, ...]) -> int:
    """How many elements of their tensor lie in none of them."""
    held = torch.zeros(regions[0].shape, dtype=torch.bool)
    for region in regions:
        region.put(held, torch.ones(1, dtype=torch.bool).expand(region.size))
    return held.numel() - int(held.count_nonzero())


def _indices(ranges: Sequence[range], beside: Tensor) -> Tensor:
    return torch.cat([torch.arange(r.start, r.stop, device=beside.device) for r in ranges])


class Slice(NamedTuple):
    region: Region
    values: Tensor  # flat
    # Of a working weight: the dtype that every use rounds it to, so that the rest does not count.
    read_as: torch.dtype | None = None

    @classmethod
    def of(cls, tensor: "Tensor | Slice") -> "Slice":
        if isinstance(tensor, Slice):
            return tensor
        values = plain(tensor)
        return cls(Region.whole(values.shape), values.reshape(-1))

    @classmethod
    def within(cls, region: Region, flat: Tensor, offset: int = 0) -> "Slice":
        """Its values begin at `offset` of a tensor that may hold others, or padding, too."""
        return cls(region, plain(flat).reshape(-1)[offset : offset + region.size])


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def plain(tensor: Tensor) -> Tensor:
    """The same memory, without autograd and without a subclass that may act on any use."""
    if type(tensor) is Tensor and not tensor.requires_grad:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(Tensor)
