"""Why a comparison failed, as data, and the words for it.

A checker returns a `Cause`: a kind, and the numbers and names that go with it. Each kind is one
function in a module of this package, and that function is the only place where it is worded. Code
that must tell causes apart looks at the kind, so the words can change freely.

The name of a kind and those of its details are stored in results, and `diff` compares them. Give a
kind only details that stay the same, but for rounding, when the same fault is found again.
"""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

Arguments = ParamSpec("Arguments")

_WORDINGS: dict[str, Callable[..., str]] = {}


@dataclass(frozen=True)
class Cause:
    kind: str
    # Numbers, names, tuples of those, or a further cause.
    details: tuple[tuple[str, Any], ...] = ()

    def is_a(self, kind: Callable[..., "Cause"]) -> bool:
        return self.kind == kind.__name__

    def __str__(self) -> str:
        # A cause that came from a rank may be of a module that this process never imported.
        if self.kind in _WORDINGS or self.kind in all_kinds():
            return _WORDINGS[self.kind](**dict(self.details))
        details = [f"{name} {value}" for name, value in self.details]
        return ", ".join([self.kind.replace("_", " "), *details])


def cause(wording: Callable[Arguments, str]) -> Callable[Arguments, Cause]:
    """Declares a kind of cause. Its name is stored in results, so it must not change."""
    kind, signature = wording.__name__, inspect.signature(wording)
    if kind in _WORDINGS:
        raise ValueError(f"there are two causes named {kind}")
    _WORDINGS[kind] = wording
    names = tuple(signature.parameters)
    defaults = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if parameter.default is not parameter.empty
    }

    @functools.wraps(wording)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Cause:
        # A cause is made for each tensor in each step, which `signature.bind` is too slow for.
        given = dict(zip(names, args, strict=False), **kwargs)
        details = defaults | given
        if len(given) != len(args) + len(kwargs) or details.keys() != signature.parameters.keys():
            raise TypeError(f"the cause {kind} takes {signature}")
        return Cause(kind, tuple([(name, details[name]) for name in names]))

    return make


def all_kinds() -> frozenset[str]:
    """Imports every module of this package, and returns the kinds that are then declared."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return frozenset(_WORDINGS)


@cause
def free_text(text: str) -> str:
    """For a user's own check, which may give its cause in words."""
    return text


def as_cause(given: Cause | str | None) -> Cause | None:
    if isinstance(given, str):
        return free_text(given) if given else None
    return given
