"""Why a comparison failed, as data, and the words for it.

A checker returns a `Cause`: a kind, and the numbers and names that go with it. Each kind is one
function in a module of this package, and that function is the only place where it is worded. Code
that must tell causes apart looks at the kind, so the words can change freely.
"""

import functools
import inspect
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
        return _WORDINGS[self.kind](**dict(self.details))


def cause(wording: Callable[Arguments, str]) -> Callable[Arguments, Cause]:
    """Declares a kind of cause. Its name is stored in results, so it must not change."""
    kind, signature = wording.__name__, inspect.signature(wording)
    if kind in _WORDINGS:
        raise ValueError(f"there are two causes named {kind}")
    _WORDINGS[kind] = wording

    @functools.wraps(wording)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Cause:
        details = signature.bind(*args, **kwargs)
        details.apply_defaults()
        return Cause(kind, tuple(details.arguments.items()))

    return make
