"""Finds what a program calls the tensor that lies at some addresses."""

import gc
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# Variables there are named for any tensor, as `input` is.
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


def name_of(storage: int, begin: int, end: int) -> str:
    """A model's name for it, or else a variable's. `storage` is its StorageImpl's address."""
    with torch._C.DisableTorchFunction():
        for candidates in (_in_models(), _in_frames()):
            for name, tensor in candidates:
                if _lies_in(getattr(tensor, "_local_tensor", tensor), storage, begin, end):
                    return name
    return ""


def _lies_in(tensor: Tensor, storage: int, begin: int, end: int) -> bool:
    if not torch._C._has_storage(tensor) or torch._C._storage_address(tensor) != storage:  # type: ignore[attr-defined]
        return False
    if not begin:  # any part of it will do
        return True
    start = tensor.data_ptr()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(tensor.numel()) and start < end and begin < start + (last + 1) * tensor.itemsize


def _in_models() -> Iterator[tuple[str, Tensor]]:
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]  # not half built
    inner = {id(child) for module in modules for child in module._modules.values()}
    for root in modules:
        if id(root) not in inner:
            yield from _in_module(root)


def _in_module(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Through the plain tables, since engines override the methods to gather parameters."""
    for path, module in nn.Module.named_modules(root):
        prefix = f"{path}." if path else ""
        for name, tensor in (*dict.items(module._parameters), *dict.items(module._buffers)):
            if tensor is None:
                continue
            yield prefix + name, tensor
            if tensor.is_leaf and tensor.grad is not None:
                yield f"{prefix}{name}.grad", tensor.grad
            for attribute, value in vars(tensor).items():  # as Megatron's main_grad
                if issubclass(type(value), Tensor):
                    yield f"{prefix}{name}.{attribute}", value


def _in_frames() -> Iterator[tuple[str, Tensor]]:
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        file = frame.f_code.co_filename
        if file.startswith(_LIBRARIES) or "/standins/" in file:
            continue
        snapshot = frame.f_locals
        variables = dict(snapshot)
        # Before Python 3.13 the frame keeps that snapshot, and so would keep the tensors alive.
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13):
            snapshot.clear()
        for name, value in (*variables.items(), *frame.f_globals.items()):
            yield from _within(name, value)


def _within(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if issubclass(type(value), Tensor):
        yield name, value
    elif type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        tensors = ((key, item) for key, item in items if issubclass(type(item), Tensor))
        yield from ((f"{name}[{key!r}]", tensor) for key, tensor in tensors)
    elif name == "self":
        for attribute, held in getattr(value, "__dict__", {}).items():
            yield from _within(f"self.{attribute}", held)
