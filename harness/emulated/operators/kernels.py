"""Makes a Python function the kernel of ATen operators on the emulated GPUs.

The function gets the device's tensors as CPU tensors, and returns new CPU tensors or its `out`. The
device treats the call as one kernel: it checks devices, looks for races, and seeds torch's CPU
generator from the device's. It may also call the function on zeros to learn the results' shapes, so
those must not depend on values.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from harness.emulated.refusals import cannot_run
from harness.emulated.tracing import untraced

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The operators that have such a kernel, each as "name" or "name.overload".
SERVED: list[str] = []
# native/host_kernels.h looks here for an operator of the same name.
_library = torch.library.Library("emulated_host", "DEF")
_OUR_NAMES = {"self": "input", "grad_out_": "grad_out"}


def find_operator(name: str) -> Any:
    """`None` if this release of torch does not have it."""
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base, None), overload or "default", None)


def serves(*names: str, ignoring: Collection[str] = ()) -> Callable[[_Function], _Function]:
    """The function takes the operator's arguments by their names, and `self` as `input`.

    An argument that it neither takes nor is `ignoring` is refused if the caller sets it, so one
    that a later torch adds is never dropped silently. An `out` is filled for it.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            if operator := find_operator(name):
                schema = operator._schema
                _library.define(str(schema).removeprefix("aten::"))
                _library.impl(name, _called_by_names(function, schema, ignoring), "CPU")
                SERVED.append(name)
        return function

    return register


def _called_by_names(function: Callable[..., Any], schema: Any, ignoring: Collection[str]) -> Any:
    names = [_OUR_NAMES.get(argument.name, argument.name) for argument in schema.arguments]
    defaults = dict(zip(names, (a.default_value for a in schema.arguments), strict=True))
    taken = inspect.signature(function).parameters

    @untraced
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        given = defaults | dict(zip(names, arguments, strict=False)) | keywords
        out = None if "out" in taken else given.pop("out", None)
        for name, value in given.items():
            if name not in taken and name not in ignoring and _is_set(value, defaults[name]):
                raise cannot_run(f"{schema.name}[{name}]", f"Leave out `{name}`, or use a real GPU")
        result = function(**{name: value for name, value in given.items() if name in taken})
        return result if out is None else _filled(out, result)

    return kernel


def _is_set(value: Any, default: Any) -> bool:
    return isinstance(value, torch.Tensor) or (bool(value) and value != default)


def _filled(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if out.dtype != result.dtype:
        raise RuntimeError(f"Expected out to have dtype {result.dtype}, but got {out.dtype}")
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)
