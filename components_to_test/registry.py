"""Finds a model, with its data, optimizer and loss, by name."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

Batch = tuple[Any, Tensor]
"""The input, or a dict of the inputs by their names in `forward`, and the label."""
Criterion = Callable[[Any, Tensor], Tensor]


class ModelBuilder(Protocol):
    def __call__(self, checkpoint: bool = False) -> nn.Module:
        """Build the model, drawing its weights from torch's global generator."""


Components = tuple[
    ModelBuilder, Iterable[Batch], Iterable[Batch], type[torch.optim.Optimizer], Criterion
]
"""(model_builder, train_dataloader, test_dataloader, optimizer_class, criterion)"""

ComponentsFunction = Callable[[], Components]
_Function = TypeVar("_Function", bound=ComponentsFunction)


class UnknownModelError(KeyError):
    """No model is registered under the name."""

    def __str__(self) -> str:
        # KeyError would print the repr of the message, quotes and all.
        return str(self.args[0])


class Registry:
    """Functions that return `Components`, by name."""

    def __init__(self) -> None:
        self._functions: dict[str, ComponentsFunction] = {}

    def register(self, name: str) -> Callable[[_Function], _Function]:
        """Return a decorator that registers a function under `name`, which must be free."""
        if not isinstance(name, str):
            raise TypeError('register needs a name: write @register(name="my_model")')

        def add(function: _Function) -> _Function:
            if name in self._functions:
                raise ValueError(f"a model named {name!r} is already registered")
            self._functions[name] = function
            return function

        return add

    def get_callable(self, name: str) -> ComponentsFunction:
        if name not in self._functions:
            raise UnknownModelError(
                f"unknown model {name!r}; choose from {', '.join(self.names())}"
            )
        return self._functions[name]

    def names(self) -> list[str]:
        """The registered names, sorted, so that the order of imports never shows."""
        return sorted(self._functions)

    def __iter__(self) -> Iterator[ComponentsFunction]:
        return iter([self._functions[name] for name in self.names()])


non_distributed_component_funcs = Registry()
