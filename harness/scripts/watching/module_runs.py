"""Notes, in the first step, the order in which modules run and a few sums of what they put out.

They show where a wrong gradient begins. They decide no verdict, so a tensor that cannot be read
is left out, and never ends the run.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from harness.emulated import races
from harness.events.records import ModuleRun, Sums
from harness.events.samples import tensors_in
from harness.judge.slices import local, plain
from harness.scripts.watching.models import Model
from harness.scripts.watching.passes import OpenPass

ELEMENTS_AT_A_TIME = 2**20  # so that a copy of the logits in fp32 cannot fill the memory

# A tensor's number of elements, and its four sums. They stay on its device until the step.
_Reading = tuple[int, Tensor]


@dataclass
class _Call:
    module: nn.Module
    shares_input: bool = False
    output: list[_Reading] = field(default_factory=list)
    output_gradient: list[_Reading] = field(default_factory=list)


class ModuleRuns:
    def __init__(self) -> None:
        self.is_on = False
        self._calls: list[_Call] = []  # of the pass that is under way
        self._passes: list[tuple[OpenPass, list[_Call]]] = []
        self._last_input: tuple[weakref.ref[Tensor], _Call] | None = None

    @torch._disable_dynamo
    def call_ended(self, module: nn.Module, args: Any, output: Any) -> None:
        call = _Call(module)
        self._calls.append(call)
        if module._parameters and args and isinstance(args[0], Tensor):
            if self._last_input and self._last_input[0]() is args[0]:
                call.shares_input = self._last_input[1].shares_input = True
            self._last_input = weakref.ref(args[0]), call
        with contextlib.suppress(Exception):
            tensor = next(t for _, t in tensors_in(output) if t.is_floating_point() and t.ndim)
            _read(call.output, tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(_read, call.output_gradient))

    def pass_ended(self, forward: OpenPass | None) -> None:
        if forward and self._calls:
            self._passes.append((forward, self._calls))
        self._calls = []

    def take(self, models: Iterable[Model]) -> list[ModuleRun]:
        """Of the passes that count for the step. After that it notes nothing more."""
        passes, self._passes, self.is_on = self._passes, [], False
        if not passes:
            return []
        names = {
            id(module): model.name_of(f"{path}." if path else "").removesuffix(".")
            for model in models
            for path, module in nn.Module.named_modules(model.root)
        }
        # A wrapper has the name of what it wraps, and only the inner one's calls are taken.
        calls_by_name: defaultdict[str, list[_Call]] = defaultdict(list)
        for forward, calls in passes:
            if forward.is_used and not forward.is_cleared:
                for call in calls:
                    if id(call.module) in names:
                        calls_by_name[names[id(call.module)]].append(call)
        return [_joined(name, calls) for name, calls in calls_by_name.items()]


@torch._disable_dynamo
def _read(readings: list[_Reading], tensor: Tensor) -> None:
    # Selective checkpointing counts a forward pass's operations, and must not see these.
    with contextlib.suppress(Exception), races.unwatched(), _disable_current_modes():
        values: Any = local(tensor)
        if hasattr(values, "trigger_wait"):
            # The script must wait for its collective itself, or that wait would be missed.
            if not values.completed:
                return
            values = values.elem
        if values.is_meta or not values.numel():
            return
        sums = []
        for piece in plain(values).reshape(-1).split(ELEMENTS_AT_A_TIME):
            piece = piece.float()
            size = piece.abs()
            terms = (piece, size, piece * piece, piece * size)
            sums.append(torch.stack([term.sum() for term in terms]))
        readings.append((values.numel(), torch.stack(sums).sum(0)))


def _joined(name: str, calls: list[_Call]) -> ModuleRun:
    innermost = calls[0].module
    calls = [call for call in calls if call.module is innermost]
    return ModuleRun(
        name=name,
        kind=type(innermost).__name__,
        shares_input=calls[0].shares_input,
        output=_total([reading for call in calls for reading in call.output]),
        output_gradient=_total([reading for call in calls for reading in call.output_gradient]),
    )


def _total(readings: list[_Reading]) -> Sums | None:
    if not readings:
        return None
    columns = zip(*(sums.tolist() for _, sums in readings), strict=True)
    return Sums(sum(elements for elements, _ in readings), *map(sum, columns))
