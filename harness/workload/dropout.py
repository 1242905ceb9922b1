"""Takes the effect out of dropout, so that the engine, DDP and the truth compute one function."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_RATE = re.compile(r"(?!.*keep).*(dropout|layerdrop|drop_?(prob|rate|ratio|path|p$)|_p?drop$)")
_LAYER = re.compile("Drop|StochasticDepth")  # whose rate is called p
_PLAIN_RATE = re.compile(r".*(dropout|_pdrop$)")
# Every form of torch.nn.functional's ends in one of these, however it was imported.
_KERNELS = [
    f"{kind}dropout{in_place}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for in_place in ("", "_")
]
_ATTENTION = "scaled_dot_product_attention"

# Gets a call's rate and input, and a function that draws the mask which the call would have.
Listener = Callable[[float, Tensor, Callable[[], Tensor]], None]


def zero_rates(model: nn.Module, keep_plain: bool = False) -> bool:
    """Those that its layers and its config hold. Returns whether there was any.

    `keep_plain` leaves those of torch's own dropout, unlike stochastic depth and the like.
    """
    found = False
    for holder in (*model.modules(), getattr(model, "config", None)):
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if isinstance(value, float) and value and _is_a_rate(holder, name):
                is_plain = isinstance(holder, nn.modules.dropout._DropoutNd) or (
                    _PLAIN_RATE.match(name) and not isinstance(holder, nn.RNNBase)
                )
                if not (keep_plain and is_plain):
                    setattr(holder, name, 0.0)
                    found = True
    return found


def _is_a_rate(holder: object, name: str) -> bool:
    if name == "p":
        return any(_LAYER.search(kind.__name__) for kind in type(holder).__mro__)
    return bool(_RATE.match(name))


@contextlib.contextmanager
def calls_without_effect(listener: Listener | None = None) -> Iterator[set[float]]:
    """Inside, torch's functions drop nothing. Yields the rates that they were given."""
    rates: set[float] = set()
    places = [(owner, name) for owner in (torch._VF, torch) for name in _KERNELS]
    places.append((nn.functional, _ATTENTION))
    originals = [getattr(owner, name) for owner, name in places]
    for (owner, name), original in zip(places, originals, strict=True):
        setattr(owner, name, _at_rate_zero(original, name, rates, listener))
    try:
        yield rates
    finally:
        for (owner, name), original in zip(places, originals, strict=True):
            setattr(owner, name, original)


def _at_rate_zero(
    function: Callable[..., Any], name: str, rates: set[float], listener: Listener | None
) -> Callable[..., Any]:
    position, keyword = (4, "dropout_p") if name == _ATTENTION else (1, "p")

    def call(*args: Any, **kwargs: Any) -> Any:
        rate = args[position] if len(args) > position else kwargs.get(keyword)
        if not rate:
            return function(*args, **kwargs)
        rates.add(rate)
        if listener:
            _tell(listener, name, rate, [*args, *kwargs.values()])
        if len(args) > position:
            return function(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return function(*args, **kwargs | {keyword: 0.0})

    return call


def _tell(listener: Listener, name: str, rate: float, arguments: list[Any]) -> None:
    first = arguments[0]
    if name == _ATTENTION:  # whose fused kernels keep their masks to themselves
        scores = (*first.shape[:-1], arguments[1].shape[-2])
        listener(rate, first, lambda: torch.ops.aten.dropout(first.new_ones(scores), rate, True))
    elif arguments[-1]:  # it trains
        kernel = getattr(torch.ops.aten, name)
        listener(rate, first, lambda: kernel(torch.ones_like(first), rate, True))
