"""Puts Python functions where torch has, or a CUDA build would have, CUDA's compiled bindings."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from harness.emulated.refusals import cannot_run


def bind(functions: Mapping[str, Callable[..., Any]]) -> None:
    """Sets these names in `torch._C`."""
    for name, function in functions.items():
        setattr(torch._C, name, _distinct(function))


def bind_in_modules(names: Mapping[str, Any]) -> None:
    """Replaces these names wherever `torch.cuda` and its modules bound them at their import."""
    cuda: Any = torch.cuda
    modules = cuda, cuda.streams, cuda.random, cuda.memory, cuda.graphs, cuda.nvtx
    for module in modules:
        vars(module).update({name: names[name] for name in names.keys() & vars(module).keys()})


def _distinct(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch's compiler keys a table by the bindings, so no two may be the same object."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def nothing(*args: Any, **kwargs: Any) -> None:
    return None


def refusal(kernel: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise cannot_run(kernel)

    return refuse


def setting(getter: str, setter: str, default: Any) -> dict[str, Callable[..., Any]]:
    """The two bindings of a setting that affects only a GPU's speed, and so is only remembered."""
    value = default

    def set_value(new_value: Any, *_: Any) -> None:
        nonlocal value
        value = new_value

    return {getter: lambda *_: value, setter: set_value}
