"""Where torch tells the watcher of passes, steps, clipping and batches."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.scripts.watching.patching import around, guarded
from harness.scripts.watching.watcher import Watcher


def install(watcher: Watcher) -> None:
    _watch_calls(watcher)
    _watch_optimizers(watcher)
    watcher.loaders.install()
    for name in ("clip_grad_norm_", "clip_grads_with_norm_"):
        if hasattr(nn.utils, name):
            _watch_clipping(watcher, name)

    autocast = torch.autocast.__init__

    def note_autocast(context: Any, *args: Any, **kwargs: Any) -> None:
        autocast(context, *args, **kwargs)
        if context._enabled:
            watcher.openings.dtypes.add(context.fast_dtype)

    note_autocast.__wrapped__ = autocast  # type: ignore[attr-defined]
    torch.autocast.__init__ = note_autocast  # type: ignore[method-assign, assignment]


def _watch_calls(watcher: Watcher) -> None:
    original, main_thread = nn.Module.__call__, threading.main_thread
    is_compiling, graph_task = torch.compiler.is_compiling, torch._C._current_graph_task_id

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not watcher.is_armed:
            return original(module, *args, **kwargs)
        is_ours = graph_task() == -1 and threading.current_thread() is main_thread()
        begun = watcher.begin_call(module, args, kwargs) if is_ours and watcher.looks else None
        output = None
        try:
            output = original(module, *args, **kwargs)
        finally:
            if begun:
                watcher.end_call(begun, output)
        if type(output) is torch.Tensor:
            watcher.openings.dtypes.add(output.dtype)
        return output

    nn.Module.__call__ = call  # type: ignore[method-assign]

    @around(torch.optim.Optimizer, "__init__")
    def construct(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        # Or every compiled module would be compiled as this one function, and share its cache.
        from torch._dynamo.eval_frame import skip_code

        skip_code(call.__code__)
        watcher.optimizer_built(args[0])

    @around(torch, "compile")
    def compile(original: Callable[..., Any], model: Any = None, **settings: Any) -> Any:
        compiled = original(model, **settings)
        if model is None or isinstance(model, nn.Module):
            return compiled
        if not watcher.openings.compiles_functions:
            watcher.openings.compiles_functions = True
            _watch_backward(watcher)
        return watcher.watching(compiled) if _is_a_users_function(model) else compiled


def _watch_backward(watcher: Watcher) -> None:
    """A compiled function may run the backward pass too, and then shows no output to hook."""
    original, note = torch.autograd.backward, guarded(watcher.passes.note_backward)

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> None:
        note()
        original(*args, **kwargs)

    torch.autograd.backward = backward


def _is_a_users_function(model: Any) -> bool:
    return type(model).__name__ == "function" and not model.__module__.startswith("torch.")


def _watch_optimizers(watcher: Watcher) -> None:
    steps = watcher.steps

    @guarded
    def before_step(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        steps.enter(optimizer)
        if not callable(closure):
            return steps.given(optimizer, kwargs)
        calls: list[None] = []

        # Lightning's passes run in here, so only then is there a gradient.
        def closure_then_read() -> Any:
            loss = closure()
            calls.append(None)
            steps.given(optimizer, kwargs, len(calls))
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_read}
        return (args[0], closure_then_read, *args[2:]), kwargs

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(guarded(lambda optimizer, *_: steps.leave(optimizer)))

    @around(torch.amp.GradScaler, "step")
    def step(original: Callable[..., Any], scaler: Any, optimizer: Any, *a: Any, **k: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *a, **k)
        watcher.note_feature("loss scale")
        with steps.may_skip(optimizer):
            return original(scaler, optimizer, *a, **k)

    for owner in (torch.optim.Optimizer, nn.Module):

        @around(owner, "zero_grad")
        def zero_grad(original: Callable[..., None], holder: Any, *a: Any, **k: Any) -> None:
            if watcher.is_armed:
                watcher.cleared(holder)
            original(holder, *a, **k)


def _watch_clipping(watcher: Watcher, name: str) -> None:
    @around(nn.utils, name)
    def clip(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        # A generator that is used up makes torch warn, which a list would not.
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        handed = (each for each in listed) if isinstance(parameters, Iterator) else parameters
        with watcher.clipping.measured(listed):
            return original(handed, *args, **kwargs)
