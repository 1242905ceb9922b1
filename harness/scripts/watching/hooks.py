"""Patches torch, so that the watcher hears of passes, steps, clipping and batches."""

import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from harness.events.samples import tensors_in
from harness.scripts.watching.patching import around, guarded
from harness.scripts.watching.watcher import Watcher

Original = Callable[..., Any]


def install(watcher: Watcher) -> None:
    _watch_modules(watcher)
    _watch_compiled_functions(watcher)
    _watch_backward(watcher)
    _watch_steps(watcher)
    _watch_autocast(watcher)
    watcher.recorder.loaders.install()
    for owner in (torch.optim.Optimizer, nn.Module):
        _watch_zero_grad(watcher, owner)
    for name in ("clip_grad_norm_", "clip_grads_with_norm_"):
        if hasattr(nn.utils, name):
            _watch_clipping(watcher, name)


def _watch_modules(watcher: Watcher) -> None:
    """Not through torch's global forward hooks, which change how it compiles and runs modules."""
    original_call, module_runs = nn.Module.__call__, watcher.recorder.module_runs
    is_compiling, graph_task = torch.compiler.is_compiling, torch._C._current_graph_task_id

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not watcher.has_an_optimizer:
            return original_call(module, *args, **kwargs)
        # A call inside a backward pass is a recomputation, and one in another thread no training.
        is_a_pass = graph_task() == -1 and threading.current_thread() is threading.main_thread()
        call = output = None
        if is_a_pass and not watcher.is_in_a_call:
            call = watcher.begin_call(module, args, kwargs)
            if call:
                args, kwargs = call.inputs
        try:
            output = original_call(module, *args, **kwargs)
            if is_a_pass and module_runs.is_on and watcher.is_in_a_call:
                module_runs.call_ended(module, args, output)
        finally:
            if call:
                watcher.end_call(call, output)
        if type(output) is torch.Tensor:
            watcher.recorder.dtypes.add(output.dtype)
        return output

    nn.Module.__call__ = call_module  # type: ignore[method-assign]

    @around(torch.optim.Optimizer, "__init__")
    def construct(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        # Or every compiled module would be compiled as this one function, and share its cache.
        # It is done only here, since building an optimizer has just imported the compiler.
        from torch._dynamo.eval_frame import skip_code

        skip_code(call_module.__code__)
        watcher.optimizer_built(optimizer)


def _watch_compiled_functions(watcher: Watcher) -> None:
    @around(torch, "compile")
    def compile(original: Original, model: Any = None, **settings: Any) -> Any:
        compiled = original(model, **settings)
        if model is None or isinstance(model, nn.Module):
            return compiled
        watcher.recorder.compiles_functions = True
        if isinstance(model, types.FunctionType) and not model.__module__.startswith("torch."):
            return watcher.watching(compiled)
        return compiled


def _watch_backward(watcher: Watcher) -> None:
    """Not through `around`, since a compiled function may run the backward pass too."""
    original = torch.autograd.backward
    under_way: list[int] = []  # the ids of the tensors that the latest call began at

    @guarded
    def note(tensors: Any) -> None:
        # Under a `TorchFunctionMode`, such as a default device, torch makes the call once more.
        ids = [id(tensor) for _, tensor in tensors_in(tensors)]
        if not ids or ids != under_way:
            under_way[:] = ids
            watcher.recorder.backward_begins(tensors)

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if watcher.has_an_optimizer and not watcher.is_in_a_trial:
            note(tensors)
        original(tensors, *args, **kwargs)
        under_way.clear()

    torch.autograd.backward = backward


def _watch_steps(watcher: Watcher) -> None:
    steps = watcher.steps

    @guarded
    def before_step(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        steps.enter(optimizer)
        if not callable(closure):
            steps.has_its_gradient(optimizer, kwargs)
            return None
        calls = 0

        # Lightning's passes run in the closure, so only after it is there a gradient.
        def closure_then_read() -> Any:
            nonlocal calls
            loss = closure()
            calls += 1
            steps.has_its_gradient(optimizer, kwargs, closure_calls=calls)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_read}
        return (args[0], closure_then_read, *args[2:]), kwargs

    @guarded
    def after_step(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        steps.leave(optimizer)

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)

    @around(torch.amp.GradScaler, "step")
    def step(original: Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        watcher.loss_scaler_steps()
        with steps.may_skip(optimizer):
            return original(scaler, optimizer, *args, **kwargs)


def _watch_zero_grad(watcher: Watcher, owner: type) -> None:
    @around(owner, "zero_grad")
    def zero_grad(original: Original, holder: Any, *args: Any, **kwargs: Any) -> None:
        if watcher.has_an_optimizer:
            watcher.gradients_cleared(holder)
        original(holder, *args, **kwargs)


def _watch_autocast(watcher: Watcher) -> None:
    """Not through `around`, since a compiled function's autocast must be seen too."""
    original = torch.autocast.__init__

    def construct(context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if context._enabled:
            watcher.recorder.dtypes.add(context.fast_dtype)

    construct.__wrapped__ = original  # type: ignore[attr-defined]
    torch.autocast.__init__ = construct  # type: ignore[method-assign, assignment]


def _watch_clipping(watcher: Watcher, name: str) -> None:
    @around(nn.utils, name)
    def clip(original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if isinstance(parameters, Iterator):  # torch warns of a generator that is empty
            parameters = (parameter for parameter in listed)
        with watcher.clipping.measured(listed):
            return original(parameters, *args, **kwargs)
