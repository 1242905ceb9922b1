"""Follows optimizers into and out of their steps, and says where each step begins and ends."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from harness.engines.layouts import is_instance
from harness.scripts.records import Optimizer, State
from harness.scripts.watching.layouts import readable_layout
from harness.scripts.watching.optimizers import described, only_wraps
from harness.scripts.watching.patching import Unreadable, guarded
from harness.scripts.watching.reading import StepReading, has_gradient

if TYPE_CHECKING:
    from harness.scripts.watching.watcher import Watcher


class Steps:
    def __init__(self, watcher: "Watcher") -> None:
        self._watcher = watcher
        self._inside: list[Any] = []  # the optimizers whose steps are under way, outermost first
        self._reading: StepReading | None = None
        self._is_ignored = False
        self._ended = 0
        self._descriptions: dict[int, tuple[Any, Optimizer]] = {}
        self._left: State = {}
        self._loose: dict[int, nn.Module] = {}

    @property
    def is_under_way(self) -> bool:
        return self._reading is not None

    def forget_optimizers(self) -> None:
        self._descriptions, self._loose = {}, {}

    def enter(self, optimizer: Any) -> None:
        if self._inside or not only_wraps(optimizer):
            self._inside.append(optimizer)

    @guarded
    def given(self, optimizer: Any, kwargs: Mapping[str, Any], closure_calls: int = 0) -> None:
        if closure_calls > 1:
            name = type(optimizer).__name__
            raise Unreadable(f"{name} computes several gradients in one step, through a closure")
        if not self._inside or self._is_ignored:
            return
        if self._reading is None:
            self._is_ignored = self._only_makes_state(self._inside[0])
            if self._is_ignored:
                return
            self._reading = self._begin(self._inside[0])
        if float(getattr(optimizer, "found_inf", None) or 0):  # a fused one skips by itself
            self._reading.record.is_skipped = True
        elif not only_wraps(optimizer) and not is_instance(
            optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"
        ):
            self._reading.given(optimizer, kwargs, self._described)

    def leave(self, optimizer: Any) -> None:
        if self._inside and self._inside[-1] is optimizer:
            self._inside.pop()
        if not self._inside:
            if self._reading:
                self._end(self._reading)
            self._reading, self._is_ignored = None, False

    @contextlib.contextmanager
    def may_skip(self, optimizer: Any) -> Iterator[None]:
        """Around a loss scaler's step."""
        ended = self._ended
        yield
        if self._ended == ended and not self._inside:
            guarded(self._skip)(optimizer)

    def _skip(self, optimizer: Any) -> None:
        while hasattr(optimizer, "optimizer"):  # Accelerate's and Lightning's wrappers
            optimizer = optimizer.optimizer
        reading = self._begin(optimizer)
        reading.record.is_skipped = True
        self._end(reading)

    @contextlib.contextmanager
    def of_an_engine(self, wrapper: Any, module: nn.Module | None = None) -> Iterator[None]:
        if self._inside:
            yield
            return
        self._inside.append(wrapper)
        reading = self._reading = guarded(self._begin)(wrapper, module, of_an_engine=True)
        try:
            yield
        finally:
            self._inside.clear()
            self._reading = None
        reading.record.is_skipped |= not reading.was_given
        guarded(self._end)(reading)

    def _only_makes_state(self, optimizer: Any) -> bool:
        """Engines and checkpoints make an optimizer's state by a step with zeros."""
        tensors = _tensors_of(optimizer)
        if any(map(has_gradient, tensors)) or self._watcher.continues_step(optimizer):
            return False
        is_idle = all(not group.get("lr") for group in optimizer.param_groups)
        is_zeroed = all(t.grad is not None for t in tensors if t.requires_grad)
        return not self._watcher.passes.has_gradient or (
            is_idle and is_zeroed and not optimizer.state
        )

    def _begin(
        self, optimizer: Any, module: nn.Module | None = None, of_an_engine: bool = False
    ) -> StepReading:
        watcher, held, strays = self._watcher, None, 0
        if of_an_engine:
            if module is not None:
                watcher.models.of(module)
            layouts = {model: readable_layout(model.root) for model in watcher.models.all}
            layouts = {m: layout for m, layout in layouts.items() if layout.wrapper is optimizer}
            if not layouts:
                raise Unreadable(f"the model that {type(optimizer).__name__} steps was not found")
        else:
            held = set(map(id, _tensors_of(optimizer)))
            strays = self._adopt_strays(optimizer)
            layouts = {
                model: readable_layout(model.root, optimizer) for model in watcher.models.all
            }
            layouts = {m: layout for m, layout in layouts.items() if layout.wrapper is None}
        record = watcher.begin_step(optimizer, layouts)
        record.strays = strays
        reading = StepReading(record, layouts, watcher.blobs, watcher.forcing is None)
        reading.begin(held, self._left)
        return reading

    def _adopt_strays(self, optimizer: Any) -> int:
        """Tensors outside all modules that train are a model too. Returns how many do not."""
        models = self._watcher.models

        def strays() -> list[Any]:
            readers = (readable_layout(model.root).reader for model in models.all)
            known = {id(span.stepped) for reader in readers for span in reader.spans()}
            return [t for t in _tensors_of(optimizer) if id(t) not in known]

        if (found := strays()) and id(optimizer) not in self._loose:
            models.find_owners(found)
            found, self._loose[id(optimizer)] = strays(), nn.Module()
            if training := [tensor for tensor in found if tensor.grad is not None]:
                holder = self._loose[id(optimizer)]
                holder._parameters.update({f"tensor{n}": t for n, t in enumerate(training, 1)})
                models.add_loose(holder)
        return sum(tensor.grad is None and tensor.requires_grad for tensor in found)

    def _described(self, optimizer: Any, names: Mapping[int, str]) -> Optimizer:
        if id(optimizer) not in self._descriptions:
            description = described(optimizer, len(self._descriptions), names)
            self._descriptions[id(optimizer)] = optimizer, description
        return self._descriptions[id(optimizer)][1]

    def _end(self, reading: StepReading) -> None:
        reading.end()
        if not reading.record.is_skipped:  # the replay starts from the first step that is taken
            self._left |= reading.record.state_after
        self._ended += 1
        self._watcher.end_step(reading)


def _tensors_of(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]
