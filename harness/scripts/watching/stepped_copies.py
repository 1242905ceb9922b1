"""Follows an optimizer that steps copies of the parameters: fp32 masters, or flat shards.

Such a script shows by two things. Backward passes reach parameters that no optimizer holds, and an
optimizer holds tensors whose gradient no backward pass has written. Which copy belongs to which
parameter is not known here. So the rank records the copies as a model of their own, and the
model's weights beside them, and `events/stepped_copies.py` joins the two afterwards.

The script writes the copies back to the model at some time after the step, maybe through an
all-gather. So what a step made of the model's weights is read only when they are next needed.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from harness.engines.layouts import Layout, layout_of
from harness.engines.reader import ModelReader
from harness.events.records import COPIES, Parts
from harness.events.tensors import Keep, TensorStore
from harness.scripts.watching.models import Model
from harness.scripts.watching.optimizers import only_wraps, tensors_of, torch_class_of
from harness.scripts.watching.reading import has_gradient, parts_of


class SteppedCopies:
    def __init__(self) -> None:
        self._optimizers = weakref.WeakValueDictionary[int, Any]()  # by their ids
        self._undecided = weakref.WeakValueDictionary[int, Any]()  # those yet to take a step
        self._unheld: dict[Model, dict[str, Tensor]] = {}  # the trainable parameters, by name
        self._hooks: dict[int, Any] = {}
        self._reached: set[int] = set()  # the tensors to which autograd has given a gradient
        self._holders: dict[int, tuple[Any, Model]] = {}  # with their optimizers, by their ids
        self._ids: set[int] = set()  # of all copies

    def optimizer_built(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = self._undecided[id(optimizer)] = optimizer

    def forget_models(self) -> None:
        self._unheld, self._hooks, self._reached = {}, {}, set()

    def meet(self, model: Model) -> None:
        """Before its first pass. A model whose optimizers hold all of it gets no hooks."""
        layout = layout_of(model.root)
        if not is_plain(layout):
            return
        for key, optimizer in list(self._optimizers.items()):
            if only_wraps(optimizer):  # it may list the parameters, and have others step copies
                del self._optimizers[key]
                self._undecided.pop(key, None)
        held = {id(t): t for optimizer in self._optimizers.values() for t in tensors_of(optimizer)}
        parameters = layout.reader.parameters.items()
        unheld = {name: p for name, p in parameters if p.requires_grad and id(p) not in held}
        if not unheld:
            return
        self._unheld[model] = unheld
        for tensor in (*held.values(), *unheld.values()):
            if tensor.requires_grad and id(tensor) not in self._hooks:
                note = functools.partial(self._note_reached, id(tensor))
                self._hooks[id(tensor)] = tensor.register_hook(note)

    def _note_reached(self, tensor_id: int, gradient: Tensor | None) -> None:
        self._reached.add(tensor_id)

    def holder_of(self, optimizer: Any, models: Iterable[Model]) -> Model | None:
        """As its step begins: a model that has the optimizer's copies, if it has any."""
        if id(optimizer) in self._undecided and self._unheld:
            del self._undecided[id(optimizer)]
            if copies := self._find_copies(optimizer, models):
                holder = nn.Module()
                parameters: dict[str, Any] = holder._parameters
                parameters.update({f"tensor{n}": t for n, t in enumerate(copies, start=1)})
                prefix = f"{COPIES}{len(self._holders) + 1}."
                self._holders[id(optimizer)] = optimizer, Model(holder, prefix)
                self._ids.update(map(id, copies))
            if not self._undecided:
                for hook in self._hooks.values():
                    hook.remove()
        return self._holders[id(optimizer)][1] if id(optimizer) in self._holders else None

    def _find_copies(self, optimizer: Any, models: Iterable[Model]) -> list[Tensor]:
        unheld = (p for parameters in self._unheld.values() for p in parameters.values())
        if not any(id(parameter) in self._reached for parameter in unheld):
            return []
        layouts = {model: layout_of(model.root) for model in models}
        if not all(is_plain(layout) or model.is_frozen for model, layout in layouts.items()):
            return []
        tensors = tensors_of(optimizer)
        copies = [tensor for tensor in tensors if id(tensor) not in self._reached]
        # A wrapper may keep its copies as parameters. But beside parameters that the optimizer
        # steps directly, one that no pass has reached is only unused.
        if len(copies) < len(tensors):
            in_models = _ids_of_parameters(layouts.values())
            copies = [tensor for tensor in copies if id(tensor) not in in_models]
        # One of the script's own may give its copies their gradients only inside its step.
        may_fill_them = torch_class_of(optimizer) is None and len(copies) == len(tensors)
        return copies if may_fill_them or any(map(has_gradient, copies)) else []

    @property
    def are_stepped(self) -> bool:
        return bool(self._holders)

    @property
    def copied_names(self) -> dict[Model, set[str]]:
        """The parameters that may have a copy, as their models' readers name them."""
        return {model: set(parameters) for model, parameters in self._unheld.items()}

    def is_a_copy(self, tensor: Tensor) -> bool:
        return id(tensor) in self._ids

    def names_in(self, layouts: Mapping[Model, Layout]) -> frozenset[str]:
        """Of the copies that a wrapper keeps among the model's parameters."""
        return frozenset(
            model.name_of(name)
            for model, layout in layouts.items()
            for name, parameter in layout.reader.parameters.items()
            if self.is_a_copy(parameter)
        )

    def read_weights(self, models: Iterable[Model], store: TensorStore) -> Parts:
        """Of the parameters that may have a copy."""
        parts: Parts = {}
        for model in models:
            parts |= parts_of(model, self._unheld.get(model, {}), store, Keep.VALUES)
        return parts


def is_plain(layout: Layout) -> bool:
    """Whether no library says where the weights and gradients of this model are."""
    return type(layout.reader) is ModelReader and layout.wrapper is None


def _ids_of_parameters(layouts: Iterable[Layout]) -> set[int]:
    return {id(parameter) for layout in layouts for parameter in layout.reader.parameters.values()}
