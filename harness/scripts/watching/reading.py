"""Reads one optimizer's step on this rank into a record, through the engines' state readers."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from harness.engines.layouts import Layout
from harness.engines.reader import Held, Span, local
from harness.engines.torch.readers.dtensors import region_of
from harness.judge.slices import Slice, plain
from harness.judge.tensors import pieces
from harness.scripts.blobs import Blobs
from harness.scripts.records import Kept, Optimizer, Part, Parts, Record, State
from harness.scripts.watching.models import Model
from harness.scripts.watching.optimizers import settings_of
from harness.scripts.watching.patching import Unreadable
from harness.training.given_gradients import divisor_of


def parts_of(model: Model, held: Held, blobs: Blobs, keep: bool) -> Parts:
    slices = {model.name_of(name): Slice.of(value) for name, value in held.items()}
    if short := [name for name, part in slices.items() if len(part.values) != part.region.size]:
        raise Unreadable(f"{short[0]} is not where its engine is known to keep it")
    return {name: blobs.part_of(part, keep) for name, part in slices.items() if part.region.size}


class StepReading:
    """`layouts` are those of the models that the optimizer steps."""

    def __init__(
        self, record: Record, layouts: Mapping[Model, Layout], blobs: Blobs, keep: bool
    ) -> None:
        self.record, self.layouts = record, layouts
        self._blobs, self._keeps_weights = blobs, keep
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.names: dict[Model, set[str]] = {}  # as their readers have them

    @property
    def was_given(self) -> bool:
        return bool(self._groups)

    def begin(self, held: set[int] | None, left: State) -> None:
        """`held` are the ids of the optimizer's tensors, unless it holds all of its model's."""
        for model, layout in self.layouts.items():
            spans = layout.reader.spans()
            self.names[model] = {s.name for s in spans if held is None or id(s.stepped) in held}
        self.record.before = self._masters()
        self.record.state_before = self._state(keep=False)
        if any(left.get(name) != own for name, own in self.record.state_before.items()):
            self.record.state_before = self._state(keep=True)

    def given(
        self, optimizer: Any, kwargs: Mapping[str, Any], describe: Callable[..., Optimizer]
    ) -> None:
        """As torch's optimizer, which may hold only some of the tensors just now, begins a step."""
        groups = {id(t): i for i, g in enumerate(optimizer.param_groups) for t in g["params"]}
        settings = [settings_of(group) for group in optimizer.param_groups]
        self._groups += zip(optimizer.param_groups, settings, strict=True)
        spans = [(m.name_of(s.name), s) for m, s in self._spans() if id(s.stepped) in groups]
        whole = {id(s.stepped): name for name, s in spans if s.stepped.shape == s.region.shape}
        description, divisor = describe(optimizer, whole), divisor_of(optimizer, kwargs)
        for name, span in spans:
            if name in self.record.settings or not span.region.size:
                continue  # one optimizer's step may call another's
            self.record.optimizers[name] = description
            self.record.groups[name] = groups[id(span.stepped)]
            self.record.settings[name] = settings[groups[id(span.stepped)]]
            if span.stepped.grad is not None:
                self.record.gradients[name] = self._gradient(span, divisor)
            if tuple(span.stepped.shape) != span.region.shape:
                self.record.shards[name] = tuple(span.stepped.shape)

    def end(self) -> None:
        self.record.after, self.record.state_after = self._masters(), self._state(keep=False)
        for group, before in self._groups:
            now = settings_of(group)
            self.record.self_set |= {key for key in before if now.get(key) != before[key]}

    def _spans(self) -> Iterator[tuple[Model, Span]]:
        for model, layout in self.layouts.items():
            yield from ((model, span) for span in layout.reader.spans())

    def _masters(self) -> Parts:
        parts: Parts = {}
        for model, layout in self.layouts.items():
            own = {n: m for n, m in layout.reader.masters().items() if n in self.names[model]}
            parts |= parts_of(model, own, self._blobs, self._keeps_weights)
        return parts

    def _gradient(self, span: Span, divisor: float) -> Part:
        gradient: Any = span.stepped.grad
        if gradient.is_sparse:
            gradient = gradient.to_dense()
        part, placements = span.cut(gradient), getattr(gradient, "placements", ())
        if placements != getattr(span.stepped, "placements", ()):
            part = Slice.within(region_of(gradient), local(gradient))
        if divisor != 1:
            part = part._replace(values=part.values.float() / divisor)
        partials = [placement for placement in placements if placement.is_partial()]
        if any(placement.reduce_op != "sum" for placement in partials):
            raise Unreadable(f"the gradient of {span.name} is yet to be reduced, and not by a sum")
        return self._blobs.part_of(part, keep=True)._replace(is_summand=bool(partials))

    def _state(self, keep: bool) -> State:
        return {
            model.name_of(name): {
                key: self._kept(value, keep)
                for key, value in own.items()
                if isinstance(value, Tensor | Slice | bool | int | float)
            }
            for model, layout in self.layouts.items()
            for name, own in layout.reader.optimizer_state().items()
            if name in self.names[model]
        }

    def _kept(self, value: Any, keep: bool) -> Kept:
        if not isinstance(value, Tensor | Slice):
            return Kept(value, abs(value))
        by_element = isinstance(value, Slice)
        part = value if isinstance(value, Slice) else Slice.of(value.to_dense())
        part = part._replace(values=part.values.cpu())
        norm = math.hypot(*(piece.float().norm().item() for piece in pieces(part.values)))
        return Kept(self._blobs.part_of(part, keep), norm, by_element)


def has_gradient(tensor: Any) -> bool:
    return tensor.grad is not None and bool(plain(local(tensor.grad)).to_dense().any())
