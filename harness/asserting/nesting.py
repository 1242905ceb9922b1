"""The values in any nesting of tensors, by path."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from harness.judge.slices import plain

Leaves = dict[str, Any]  # whole tensors on the CPU; Python's numbers, strings and None


def leaves_of(nested: object) -> Leaves:
    """Copies, so that later work on the originals changes nothing."""
    return {
        path: _whole(value) if isinstance(value, Tensor) else value
        for path, value in originals_of(nested).items()
    }


def originals_of(nested: object) -> dict[str, Any]:
    originals: dict[str, Any] = {}
    for path, value in _walk(nested, ""):
        if path in originals:
            raise TypeError(f"two of the values are both called {path}")
        originals[path] = value
    return originals


def is_inexact(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point())


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, numpy.ndarray | numpy.generic | complex):
        value = torch.as_tensor(value)
    if value is None or isinstance(value, Tensor | numbers.Real | str | bytes | torch.dtype):
        yield path, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _walk(inner, f"{path}.{key}" if path else str(key))
    elif dataclasses.is_dataclass(value):
        yield from _walk({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path)
    elif isinstance(value, Iterable) and not isinstance(value, torch.nn.Module | set | frozenset):
        for index, inner in enumerate(value):
            yield from _walk(inner, f"{path}[{index}]")
    else:
        raise TypeError(
            f"{path or 'the result'} is a {type(value).__name__}: give tensors, DTensors or "
            "numbers, in dicts, lists, tuples or dataclasses; of a model, its state_dict()"
        )


def _whole(tensor: Tensor) -> Tensor:
    if type(tensor).__name__ == "ShardedTensor":
        raise TypeError("a ShardedTensor cannot be read: give its local shard, or a DTensor")
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    if hasattr(tensor, "wait"):  # of a collective that is still under way
        tensor = tensor.wait()
    tensor = plain(tensor.to_dense()).to("cpu", copy=True)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
