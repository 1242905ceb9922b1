"""Tells where an optimizer's step begins and ends.

torch's hooks fire for every `step` method, and several may be under way at once: a wrapper calls
its inner optimizer, and DeepSpeed calls torch's for one group at a time. The outermost is the step.
A loss scaler or an engine may also skip a step without calling any optimizer.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from harness.engines.layouts import Unreadable, layout_of
from harness.scripts.watching.optimizers import is_zero_redundancy, only_wraps, tensors_of
from harness.scripts.watching.patching import guarded
from harness.scripts.watching.reading import StepReading, has_gradient
from harness.scripts.watching.recorder import Recorder


class Steps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._inside: list[Any] = []  # the optimizers whose steps are under way, outermost first
        self._reading: StepReading | None = None
        self._is_ignored = False  # the step that is under way is no training
        self._turns_ended = 0

    @property
    def is_under_way(self) -> bool:
        return self._reading is not None

    def enter(self, optimizer: Any) -> None:
        if self._inside or not only_wraps(optimizer):
            self._inside.append(optimizer)

    @guarded
    def has_its_gradient(
        self, optimizer: Any, kwargs: Mapping[str, Any], closure_calls: int = 0
    ) -> None:
        """Called as the step begins, or after its closure if it has one."""
        if closure_calls > 1:
            name = type(optimizer).__name__
            raise Unreadable(f"{name} computes several gradients in one step, through a closure")
        if not self._inside or self._is_ignored:
            return
        if self._reading is None:
            self._is_ignored = self._only_makes_state(self._inside[0])
            if self._is_ignored:
                return
            self._reading = self._begin_for_torch(self._inside[0])
        if float(getattr(optimizer, "found_inf", None) or 0):  # a fused one skips by itself
            self._reading.is_skipped = True
        elif not only_wraps(optimizer) and not is_zero_redundancy(optimizer):
            self._reading.read_gradients(optimizer, kwargs)

    @guarded
    def leave(self, optimizer: Any) -> None:
        if self._inside and self._inside[-1] is optimizer:
            self._inside.pop()
        if not self._inside:
            if self._reading:
                self._end(self._reading)
            self._reading, self._is_ignored = None, False

    @contextlib.contextmanager
    def may_skip(self, optimizer: Any) -> Iterator[None]:
        """Goes around a loss scaler's step."""
        turns_ended = self._turns_ended
        yield
        if self._turns_ended == turns_ended and not self._inside:
            self._record_skipped(optimizer)

    @guarded
    def _record_skipped(self, optimizer: Any) -> None:
        while hasattr(optimizer, "optimizer"):  # Accelerate's and Lightning's wrappers
            optimizer = optimizer.optimizer
        reading = self._begin_for_torch(optimizer)
        reading.is_skipped = True
        self._end(reading)

    @contextlib.contextmanager
    def of_an_engine(self, wrapper: Any, module: nn.Module | None = None) -> Iterator[None]:
        """Goes around the step of an engine's own optimizer, which may not call torch's at all."""
        if self._inside:
            yield
            return
        self._inside.append(wrapper)
        reading = self._reading = self._begin_for_an_engine(wrapper, module)
        try:
            yield
        finally:
            self._inside.clear()
            self._reading = None
        reading.is_skipped |= not reading.has_read_gradients
        self._end(reading)

    def _only_makes_state(self, optimizer: Any) -> bool:
        """Engines and checkpoints make an optimizer's state by a step with zeros."""
        tensors = tensors_of(optimizer)
        if any(map(has_gradient, tensors)) or self._recorder.continues_step(optimizer):
            return False
        if not self._recorder.passes.has_gradient:
            return True
        has_no_rate = all(not group.get("lr") for group in optimizer.param_groups)
        has_zeros = all(tensor.grad is not None for tensor in tensors if tensor.requires_grad)
        return has_no_rate and has_zeros and not optimizer.state

    @guarded
    def _begin_for_an_engine(self, wrapper: Any, module: nn.Module | None) -> StepReading:
        models = self._recorder.models
        if module is not None:
            models.of(module)
        layouts = {model: layout_of(model.root) for model in models.all}
        stepped = {model: layout for model, layout in layouts.items() if layout.wrapper is wrapper}
        if not stepped:
            raise Unreadable(f"the model that {type(wrapper).__name__} steps was not found")
        return self._recorder.begin_turn(wrapper, stepped, held=None)

    def _begin_for_torch(self, optimizer: Any) -> StepReading:
        models, copies = self._recorder.models, self._recorder.copies
        holder = copies.holder_of(optimizer, models.all)
        strays = self._adopt_strays(optimizer)
        layouts = {model: layout_of(model.root, optimizer) for model in models.all}
        stepped = {model: layout for model, layout in layouts.items() if layout.wrapper is None}
        if holder:
            stepped[holder] = layout_of(holder.root, optimizer)
        held = set(map(id, tensors_of(optimizer)))
        reading = self._recorder.begin_turn(optimizer, stepped, held)
        if copies.are_stepped:
            reading.copy_names = copies.names_in(layouts)
        reading.strays = strays
        return reading

    def _adopt_strays(self, optimizer: Any) -> int:
        """Finds the models of the optimizer's tensors that no known model has.

        Those in no module at all make a model of their own if they train. Returns how many do not.
        """
        models = self._recorder.models

        def find_strays() -> list[Any]:
            readers = (layout_of(model.root).reader for model in models.all)
            known = {id(span.stepped) for reader in readers for span in reader.spans()}
            unknown = (tensor for tensor in tensors_of(optimizer) if id(tensor) not in known)
            return [tensor for tensor in unknown if not self._recorder.copies.is_a_copy(tensor)]

        strays = find_strays()
        if strays and id(optimizer) not in models.searched_optimizers:
            models.searched_optimizers.add(id(optimizer))
            models.find_owners(strays)
            strays = find_strays()
            if training := [tensor for tensor in strays if tensor.grad is not None]:
                models.add_without_a_module(training)
        return sum(tensor.grad is None and tensor.requires_grad for tensor in strays)

    @guarded
    def _end(self, reading: StepReading) -> None:
        self._turns_ended += 1
        self._recorder.end_turn(reading)
