"""Finds the copies of its weights that a script keeps, wherever it keeps them."""

import gc
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from harness.engines.reader import local
from harness.judge.slices import Slice, plain


def live_tensors() -> list[Tensor]:
    """Those that hold floating-point values and are no result of a differentiated operation."""
    # By type, since `isinstance` would ask lazy objects for their class.
    tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
    return [tensor for tensor in tensors if can_be_read(tensor) and not tensor.grad_fn]


def can_be_read(tensor: Any) -> bool:
    """FSDP and ZeRO keep tensors whose memory they have freed."""
    values = local(tensor)
    if type(values) not in (Tensor, torch.nn.Parameter) or values.layout != torch.strided:
        return False
    if values.is_meta or values.is_nested or not values.is_floating_point():
        return False
    return torch._C._has_storage(values) and 0 < values.nbytes <= values.untyped_storage().nbytes()


class Copies:
    def __init__(self) -> None:
        self._by_size: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in live_tensors():
            if (values := plain(local(tensor))).is_contiguous() and not values.is_inference():
                self._by_size[values.numel()].append(values.view(-1))

    def of(self, held: Tensor | Slice) -> list[Slice]:
        """None of zeros or ones, which any number of other tensors may equal."""
        region, values, _ = Slice.of(held)
        if (values == 0).all() or (values == 1).all():
            return []
        others = self._by_size[values.numel()]
        return [Slice(region, other) for other in others if torch.equal(other.to(values), values)]
