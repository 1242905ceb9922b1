"""Turns dropout off, so that the engine, DDP and the truth compute one function."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

_RATE = re.compile(r"(?!.*keep).*(dropout|layerdrop|drop_?(prob|rate|ratio|path|p$)|_p?drop$)")
_LAYER = re.compile("Drop|StochasticDepth")  # whose rate is called p
# Every form of torch.nn.functional's ends in one of these, however it was imported.
_KERNELS = [
    f"{kind}dropout{in_place}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for in_place in ("", "_")
]


def zero_rates(model: nn.Module) -> bool:
    """Those that its layers and its config hold. Returns whether there was any."""
    found = False
    for holder in (*model.modules(), getattr(model, "config", None)):
        drops = any(_LAYER.search(kind.__name__) for kind in type(holder).__mro__)
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if (
                isinstance(value, float)
                and value
                and (_RATE.match(name) or (drops and name == "p"))
            ):
                setattr(holder, name, 0.0)
                found = True
    return found


@contextlib.contextmanager
def calls_without_effect() -> Iterator[set[float]]:
    """Inside, torch's functions drop nothing. Yields the rates that they were given."""
    rates: set[float] = set()
    places = [(owner, name, 1, "p") for owner in (torch._VF, torch) for name in _KERNELS]
    places.append((nn.functional, "scaled_dot_product_attention", 4, "dropout_p"))
    originals = [getattr(owner, name) for owner, name, *_ in places]
    for (owner, name, position, keyword), original in zip(places, originals, strict=True):
        setattr(owner, name, _at_rate_zero(original, position, keyword, rates))
    try:
        yield rates
    finally:
        for (owner, name, *_), original in zip(places, originals, strict=True):
            setattr(owner, name, original)


def _at_rate_zero(
    function: Callable[..., Any], position: int, keyword: str, rates: set[float]
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and args[position]:
            rates.add(args[position])
            args = (*args[:position], 0.0, *args[position + 1 :])
        elif kwargs.get(keyword):
            rates.add(kwargs[keyword])
            kwargs[keyword] = 0.0
        return function(*args, **kwargs)

    return call
