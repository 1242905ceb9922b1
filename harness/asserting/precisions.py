"""Follows which precisions have gone into each tensor that the reference computes.

A tensor's dtype does not tell: an fp32 loss may come from bf16 logits, while the fp32 weights
beside it never met bf16. Nor does its error, since many roundings may cancel by luck.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


def coarsest_of(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=_eps)


def finest_of(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return min(dtypes, key=_eps)


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


class Roundings:
    """By memory, which views share, the coarsest dtype that was rounded to on the way there."""

    def __init__(self) -> None:
        self._coarsest = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> torch.dtype:
        return self._coarsest.get(_memory(tensor), torch.float64)

    def follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        given = _tensors((args, kwargs))
        inherited = coarsest_of([torch.float64, *map(self.of, given)])
        read = [_memory(tensor) for tensor in given]
        made = [t for t in _tensors(result) if not any(_memory(t) is memory for memory in read)]
        formals = func._schema.arguments
        by_name = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        written = [by_name.get(formal.name) for formal in formals if _is_written(formal)]
        for tensor in (*made, *_tensors(written)):
            stored = tensor.dtype if tensor.is_floating_point() else torch.float64
            self._coarsest[_memory(tensor)] = coarsest_of([inherited, stored])


def _is_written(formal: Any) -> bool:
    """Of an operator's argument. Batch norm writes its running statistics unannounced."""
    is_announced = formal.alias_info is not None and formal.alias_info.is_write
    return is_announced or formal.name.startswith("running_")


def _tensors(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor
