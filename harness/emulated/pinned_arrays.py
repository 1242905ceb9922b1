"""NumPy's use of pinned memory, which goes past torch's ops.

`numpy()` itself reads nothing: code may make the array during a copy, wait, and read it then.
"""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from harness.emulated import races
from harness.emulated.library import native, ops
from harness.emulated.tracing import untraced

_numpy = torch.Tensor.numpy
_as_array = torch.Tensor.__array__
_READ_NOTHING = {"empty_like", "zeros_like", "ones_like", "full_like", "shape", "ndim", "size"}
_READ_NOTHING |= {"reshape", "ravel", "squeeze", "expand_dims", "transpose", "split", "array_split"}


class PinnedArray(np.ndarray):
    """Tells the race detector when its elements are used."""

    storage: torch.UntypedStorage | None

    def __array_finalize__(self, source: Any) -> None:
        is_view = source is not None and np.may_share_memory(_plain(self), _plain(source))
        self.storage = getattr(source, "storage", None) if is_view else None
        if isinstance(source, PinnedArray) and not is_view:
            _used(source)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(PinnedArray, _used, (args, kwargs))
        return getattr(ufunc, method)(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ in _READ_NOTHING:
            return super().__array_function__(function, types, args, kwargs)
        args, kwargs = tree_map_only(PinnedArray, _used, (args, kwargs))
        return function(*args, **kwargs)

    def _part(self, key: Any) -> Any:
        """As an array, even if it is one element."""
        found = super().__getitem__(key)
        is_element = isinstance(found, np.generic)
        return super().__getitem__((*np.index_exp[key], ...)) if is_element else found

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        if isinstance(found, np.generic):
            _used(self._part(key))
        return found

    def __setitem__(self, key: Any, value: Any) -> None:
        _used(self._part(key))
        super().__setitem__(key, value)


def _using(name: str) -> Any:
    return lambda array, *args, **kwargs: getattr(_used(array), name)(*args, **kwargs)


for _name in ("item", "tolist", "tobytes", "__float__", "__int__", "__repr__", "__reduce_ex__"):
    setattr(PinnedArray, _name, _using(_name))


def _plain(array: Any) -> np.ndarray:
    return np.ndarray.view(array, np.ndarray)


def _used(array: Any) -> np.ndarray:
    plain, storage = _plain(array), getattr(array, "storage", None)
    if storage is not None and plain.size:
        steps = zip(plain.shape, plain.strides, strict=True)
        backwards = sum((count - 1) * stride for count, stride in steps if stride < 0)
        first = plain.ctypes.data + backwards - storage.data_ptr()
        shape, strides = (*plain.shape, plain.itemsize), (*map(abs, plain.strides), 1)
        covered = torch.empty(0, dtype=torch.uint8, device="cpu")
        ops.host_used(covered.set_(storage, first, shape, strides), "NumPy")
    return plain


@untraced
def numpy(tensor: torch.Tensor, *, force: bool = False) -> np.ndarray:
    if type(tensor) is not torch.Tensor or not (native.watches() and tensor.is_pinned()):
        return _numpy(tensor, force=force)
    with races.unwatched():
        array = _numpy(tensor, force=force).view(PinnedArray)
    array.storage = tensor.untyped_storage()
    return array


def _array(tensor: torch.Tensor, dtype: Any = None) -> np.ndarray:
    """NumPy makes a plain array of the result, whose use nothing would see."""
    array = _as_array(tensor, dtype)
    return _used(array) if isinstance(array, PinnedArray) else array


def install() -> None:
    torch.Tensor.numpy = numpy  # type: ignore[method-assign, assignment]
    torch.Tensor.__array__ = _array  # type: ignore[method-assign]
