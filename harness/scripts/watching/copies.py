"""Finds the copies of its weights that a script keeps, wherever it keeps them.

Libraries hold moving averages and Lookahead's slow weights in modules, lists and dictionaries, and
may never call them. So they are sought among all the tensors that Python's collector knows.
"""

import gc
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.judge.slices import Slice, local, plain
from harness.scripts.watching.models import Model

ELEMENTS_READ = 256


def _live_tensors() -> list[Tensor]:
    """Those that hold floating-point values and are no result of a differentiated operation."""
    # By type, since `isinstance` would ask lazy objects for their class.
    tensors = (thing for thing in gc.get_objects() if issubclass(type(thing), Tensor))
    return [tensor for tensor in tensors if _can_be_read(tensor) and _is_no_result(tensor)]


def _is_no_result(tensor: Tensor) -> bool:
    # A view of a parameter raises when asked for its `grad_fn`, if it was made without gradients.
    return not (tensor.requires_grad and (tensor._is_view() or tensor.grad_fn))


def _can_be_read(tensor: Any) -> bool:
    """FSDP and ZeRO keep tensors whose memory they have freed."""
    values = local(tensor)
    if type(values) not in (Tensor, torch.nn.Parameter) or values.layout != torch.strided:
        return False
    if values.is_meta or values.is_nested or not values.is_floating_point():
        return False
    return torch._C._has_storage(values) and 0 < values.nbytes <= values.untyped_storage().nbytes()


class ExactCopies:
    def __init__(self) -> None:
        self._by_size: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in _live_tensors():
            values = plain(local(tensor))
            if values.is_contiguous() and not values.is_inference():
                self._by_size[values.numel()].append(values.view(-1))

    def of(self, held: Tensor | Slice) -> list[Slice]:
        """None of zeros or ones, which any number of other tensors may equal."""
        region, values, _ = Slice.of(held)
        if (values == 0).all() or (values == 1).all():
            return []
        others = self._by_size[values.numel()]
        return [Slice(region, other) for other in others if torch.equal(other.to(values), values)]


class MovingAverages:
    """It follows one parameter, and looks for another tensor that is much like it."""

    def __init__(self) -> None:
        self._seen: list[Tensor] = []  # the parameter's first elements, at each step so far

    def are_found(self, optimizer: Any, models: Sequence[Model]) -> bool:
        """To be called as each step begins. It looks only at the second."""
        if len(self._seen) > 1:
            return False
        parameters = [p for model in models for p in model.root.parameters()]
        trained = [p for p in parameters if p.requires_grad and _can_be_read(p)]
        if not trained:
            return False
        followed = max(trained, key=lambda p: (p.ndim > 1, local(p).numel()))
        self._seen.append(_beginning(followed))
        if len(self._seen) == 1:
            return False
        # Megatron's chain of optimizers has only `items`, and its groups have the master weights.
        by_tensor = dict(getattr(optimizer, "state", {}).items())
        masters = [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]
        # ZeroRedundancyOptimizer loads None for what other ranks hold.
        states = (state for state in by_tensor.values() if isinstance(state, dict))
        known = [*parameters, *masters, *(value for state in states for value in state.values())]
        in_frozen_models = {id(p) for m in models if m.is_frozen for p in m.root.parameters()}
        ignored = {id(t) for tensor in known for t in (tensor, local(tensor))} - in_frozen_models
        return any(
            self._is_an_average(other, followed, is_run=id(other) in in_frozen_models)
            for other in _live_tensors()
            if id(other) not in ignored and other.shape == followed.shape
        )

    def _is_an_average(self, other: Tensor, followed: Tensor, is_run: bool) -> bool:
        values, now = _beginning(other), self._seen[-1]
        if values.shape != now.shape or not torch.cosine_similarity(values, now, 0) > 0.9:
            return False
        if not any(torch.equal(values, seen.to(other.dtype).float()) for seen in self._seen):
            return True
        # An exact copy in a module that never runs may be an average that is not updated yet.
        shares_memory = local(other).data_ptr() == local(followed).data_ptr()
        return isinstance(other, torch.nn.Parameter) and not is_run and not shares_memory


def _beginning(tensor: Tensor) -> Tensor:
    return plain(local(tensor)).reshape(-1)[:ELEMENTS_READ].to("cpu", torch.float32, copy=True)
