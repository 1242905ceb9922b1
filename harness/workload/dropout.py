"""Takes the effect out of dropout, so that the engine, DDP and the truth compute one function.

A rate that a layer holds is set to zero. A rate that the code passes by itself is replaced in
torch's dispatcher. Every caller ends up there, also TorchScript and torch.compile's tracing, and
torch's Python functions stay the objects that tensor subclasses and compilers recognise.
"""

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._C import DispatchKey

from harness.emulated.tracing import untraced

_RATE = re.compile(r"(?!.*keep).*(dropout|layerdrop|drop_?(prob|rate|ratio|path|p$)|_p?drop$)")
_LAYER = re.compile("Drop|StochasticDepth")  # whose rate is called p
_PLAIN_RATE = re.compile(r".*(dropout|_pdrop$)")
_DROPOUTS = [
    f"{kind}dropout{in_place}"
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for in_place in ("", "_")
]
# On a GPU, causal biases and nested tensors call the fused kernels directly.
_ATTENTIONS = [
    "scaled_dot_product_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_flash_attention_forward",
    "_efficient_attention_forward",
    "_cudnn_attention_forward",
]
# TorchScript's optimiser rewrites dropout as this pair, and works out the backward scale itself.
_NATIVE, _NATIVE_BACKWARD = "native_dropout", "native_dropout_backward"
# Under vmap and grad, torch has another dropout at this dispatch key.
_UNDER_TORCH_FUNC = "FuncTorchDynamicLayerFrontMode"
# By operator, the argument that is replaced and the value at which it has no effect.
_NEUTRAL_ARGUMENTS = {
    **dict.fromkeys([*_DROPOUTS, _NATIVE], ("p", 0.0)),
    **dict.fromkeys(_ATTENTIONS, ("dropout_p", 0.0)),
    _NATIVE_BACKWARD: ("scale", 1.0),
}

# Gets a call's rate and input, and a function that draws the mask which the call would have.
Listener = Callable[[float, Tensor, Callable[[], Tensor]], None]


class _Scope(NamedTuple):
    rates: set[float]
    listener: Listener | None


class _Thread(threading.local):
    is_in_listener = False  # where dropout keeps its effect, so that masks can be drawn


_scopes: list[_Scope] = []  # the innermost, which alone hears of the calls, comes last
_thread = _Thread()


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
    with contextlib.ExitStack() as stack:
        if not _scopes:
            stack.enter_context(_kernels_replaced())
            stack.enter_context(_without_autograd_cache())
        _scopes.append(scope := _Scope(set(), listener))
        stack.callback(_scopes.pop)
        yield scope.rates


@contextlib.contextmanager
def _without_autograd_cache() -> Iterator[None]:
    """torch.compile keys this cache by the graph from before the dispatcher.

    It would serve us code that drops, and the user's real training code that does not. A setting
    holds for one thread and yields to the environment, so this forces it as the environment does.
    """
    settings: Any = vars(torch._functorch.config)["_config"]
    with contextlib.ExitStack() as stack:
        for name in ("enable_autograd_cache", "enable_remote_autograd_cache"):
            # A torch whose settings cannot be forced has the cache off by default.
            if hasattr(setting := settings.get(name), "env_value_force"):
                stack.callback(setattr, setting, "env_value_force", setting.env_value_force)
                setting.env_value_force = False
        yield


@contextlib.contextmanager
def _kernels_replaced() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in filter(functools.partial(hasattr, torch.ops.aten), _NEUTRAL_ARGUMENTS):
            operator = getattr(torch.ops.aten, name).default
            # Above autograd, which then saves the neutral value for the backward pass.
            keys = ["AutogradCPU", "AutogradCUDA", "AutogradNestedTensor"]
            if _is_composite(operator):
                keys += ["CPU", "CUDA"]  # where it arrives in inference mode
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _UNDER_TORCH_FUNC):
                keys.append(_UNDER_TORCH_FUNC)
            kernels = {key: _neutral(name, _present_kernel(operator, key)) for key in keys}
            # Emulated GPUs have an attention of their own, which returns when ours is removed.
            overriding = {"allow_override": True} if hasattr(torch.library, "get_kernel") else {}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that kernels are overridden
                for key, kernel in kernels.items():
                    library.impl(name, kernel, key, with_keyset=True, **overriding)
        yield


def _is_composite(operator: Any) -> bool:
    return operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)


def _present_kernel(operator: Any, key: str) -> Callable[..., Any]:
    """It takes the call's dispatch keys before the operator's arguments."""
    if hasattr(torch.library, "get_kernel"):
        return torch.library.get_kernel(operator, key).call_boxed
    # An older torch can call only the kernel that is registered for all devices.
    is_composite = _is_composite(operator)
    general = DispatchKey.CompositeImplicitAutograd if is_composite else DispatchKey.Autograd
    return lambda keys, *args, **kwargs: operator._op_dk(general, *args, **kwargs)


def _neutral(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    argument, neutral = _NEUTRAL_ARGUMENTS[name]
    schema = getattr(torch.ops.aten, name).default._schema
    position = [formal.name for formal in schema.arguments].index(argument)

    @untraced
    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # The dispatcher passes by position, and leaves out trailing defaults.
        if len(args) <= position or args[position] == neutral or _thread.is_in_listener:
            return kernel(keys, *args, **kwargs)
        if name != _NATIVE_BACKWARD:
            _report(name, args[position], args)
        return kernel(keys, *args[:position], neutral, *args[position + 1 :], **kwargs)

    return call


def _report(name: str, rate: float, args: tuple[Any, ...]) -> None:
    rates, listener = _scopes[-1]
    rates.add(rate)
    if not listener or (name not in _ATTENTIONS and args[2] is False):  # it does not train
        return
    given = args[0]

    def draw() -> Tensor:
        if name in _ATTENTIONS:  # whose fused kernels keep their masks to themselves
            scores = given.new_ones(*given.shape[:-1], args[1].shape[-2])
            return torch.ops.aten.dropout(scores, rate, True)
        operator = getattr(torch.ops.aten, "dropout" if name == _NATIVE else name)
        return operator(torch.ones_like(given), rate, True)

    _thread.is_in_listener = True
    try:
        listener(rate, given, draw)
    finally:
        _thread.is_in_listener = False
