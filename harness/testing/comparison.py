"""Assertions on tensors and on nests of them. None passes on what it did not compare."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

__tracebackhide__ = True


def has_inf_or_nan(tensor: Tensor) -> bool:
    return not bool(torch.isfinite(tensor).all())


def assert_equal(a: Tensor, b: Tensor) -> None:
    """Every element is equal. Only a scalar is broadcast."""
    if difference := _difference(a, b):
        raise AssertionError(f"not equal: {difference}\n{a}\n{b}")


def assert_not_equal(a: Tensor, b: Tensor) -> None:
    if not _difference(a, b):
        raise AssertionError(f"expected a difference, but both are\n{a}")


def assert_close_loose(a: Tensor, b: Tensor, rtol: float = 1e-3, atol: float = 1e-3) -> None:
    assert_close(a, b, rtol=rtol, atol=atol)


def assert_equal_in_group(tensor: Tensor, process_group: dist.ProcessGroup | None = None) -> None:
    """Every rank of the group holds the same tensor. All of them call this, and all fail alike."""
    ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
    # As objects, because a tensor collective crashes or hangs on shapes that differ.
    gathered: list[Any] = [None] * len(ranks)
    dist.all_gather_object(gathered, tensor.detach().to("cpu", copy=True), group=process_group)
    first = gathered[0]
    for rank, other in zip(ranks[1:], gathered[1:], strict=True):
        if (first.shape, first.dtype) != (other.shape, other.dtype):
            difference = f"{first.dtype}{list(first.shape)} and {other.dtype}{list(other.shape)}"
        else:
            difference = _difference(first, other)
        if difference:
            raise AssertionError(f"ranks {ranks[0]} and {rank} differ: {difference}")


def check_state_dict_equal(
    d1: Mapping[Any, Any],
    d2: Mapping[Any, Any],
    ignore_device: bool = True,
    ignore_dtype: bool = False,
) -> None:
    """Keys and lengths match at every depth, and tensors do within ``assert_close_loose``."""

    def compare(a: Tensor, b: Tensor) -> None:
        if ignore_device:
            a, b = a.cpu(), b.cpu()
        assert_close_loose(a.to(b.dtype) if ignore_dtype else a, b)

    _compare_nests(d1, d2, "state_dict", compare)


def check_state_dict_equal_pytree(
    d1: Mapping[Any, Any], d2: Mapping[Any, Any], ignore_device: bool = True
) -> None:
    check_state_dict_equal(d1, d2, ignore_device)


def assert_hf_output_close(
    out1: Any,
    out2: Any,
    ignore_keys: Collection[str] | None = None,
    track_name: str = "",
    atol: float = 1e-5,
    rtol: float = 1e-5,
) -> None:
    """Two outputs of a transformers model match, apart from ``ignore_keys`` at any depth."""

    def compare(a: Tensor, b: Tensor) -> None:
        assert_close(a, b, atol=atol, rtol=rtol)

    _compare_nests(out1, out2, track_name or "output", compare, ignore_keys or ())


def _difference(first: Any, second: Any) -> str:
    a, b = (torch.as_tensor(each) for each in (first, second))
    broadcasts_a_scalar = 0 in (a.dim(), b.dim()) and a.numel() and b.numel()
    if a.shape != b.shape and not broadcasts_a_scalar:
        return f"shapes {list(a.shape)} and {list(b.shape)}"
    # The originals, so that a Python float is not first rounded to float32.
    unequal = torch.as_tensor(first != second)
    return f"{int(unequal.sum())} of {unequal.numel()} elements" if unequal.any() else ""


def _compare_nests(
    a: Any,
    b: Any,
    path: str,
    compare_tensors: Callable[[Tensor, Tensor], None],
    ignored_keys: Collection[str] = (),
) -> None:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        only_a = [key for key in a if key not in b and key not in ignored_keys]
        only_b = [key for key in b if key not in a and key not in ignored_keys]
        if only_a or only_b:
            raise AssertionError(f"{path}: keys only in the first {only_a}, the second {only_b}")
        for key in a:
            if key not in ignored_keys:
                _compare_nests(a[key], b[key], f"{path}[{key!r}]", compare_tensors, ignored_keys)
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
        if len(a) != len(b):
            raise AssertionError(f"{path}: lengths {len(a)} and {len(b)}")
        for index, (item_a, item_b) in enumerate(zip(a, b, strict=True)):
            _compare_nests(item_a, item_b, f"{path}[{index}]", compare_tensors, ignored_keys)
    elif isinstance(a, Tensor) and isinstance(b, Tensor):
        try:
            compare_tensors(a, b)
        except AssertionError as error:
            raise AssertionError(f"{path}: {error}") from None
    elif isinstance(a, Tensor) or isinstance(b, Tensor):
        raise AssertionError(f"{path}: a {type(a).__name__} and a {type(b).__name__}")
    elif a != b:
        raise AssertionError(f"{path}: {a!r} != {b!r}")
