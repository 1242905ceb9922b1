"""Finds out whether a script keeps a moving average of its weights, which is not judged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.engines.reader import local
from harness.judge.slices import plain
from harness.scripts.watching.live_tensors import can_be_read, live_tensors
from harness.scripts.watching.models import Model

ELEMENTS_READ = 256


class MovingAverages:
    """It follows one parameter, and looks among all live tensors for another that is like it.

    Libraries keep their averages in modules, lists and dictionaries, and may never call them.
    """

    def __init__(self) -> None:
        self._seen: list[Tensor] = []  # the parameter's first elements, at each step so far

    def are_found(self, optimizer: Any, models: Sequence[Model]) -> bool:
        """To be called as each step begins. It looks at the second."""
        parameters = [p for model in models for p in model.root.parameters()]
        trained = [p for p in parameters if p.requires_grad and can_be_read(p)]
        if len(self._seen) > 1 or not trained:
            return False
        followed = max(
            trained, key=lambda parameter: (parameter.ndim > 1, local(parameter).numel())
        )
        self._seen.append(now := _beginning(followed))
        if len(self._seen) == 1:
            return False
        # ZeroRedundancyOptimizer loads None for what other ranks hold.
        states = (
            each for each in getattr(optimizer, "state", {}).values() if isinstance(each, dict)
        )
        state = [value for each in states for value in each.values()]
        known = {id(tensor) for value in (*parameters, *state) for tensor in (value, local(value))}
        frozen_models = {id(p) for m in models if m.is_frozen for p in m.root.parameters()}
        known -= frozen_models
        for other in live_tensors():
            if id(other) in known or other.shape != followed.shape:
                continue
            values = _beginning(other)
            if values.shape != now.shape or not torch.cosine_similarity(values, now, 0) > 0.9:
                continue
            # A copy in a module that never runs may be an average that has not been updated yet.
            is_idle = isinstance(other, torch.nn.Parameter) and id(other) not in frozen_models
            is_a_copy = any(torch.equal(values, s.to(other.dtype).float()) for s in self._seen)
            if not is_a_copy or (is_idle and not _shares_memory(other, followed)):
                return True
        return False


def _beginning(tensor: Tensor) -> Tensor:
    return plain(local(tensor)).reshape(-1)[:ELEMENTS_READ].to("cpu", torch.float32, copy=True)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return local(first).data_ptr() == local(second).data_ptr()
