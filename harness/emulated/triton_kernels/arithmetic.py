"""Mends and extends the operations of Triton's interpreter, which computes with NumPy.

NumPy has no bf16 or float8. The interpreter holds their bits in unsigned integers, and then adds,
compares and multiplies those integers. Here it holds their values in fp32 instead, and each result
is rounded to its type. Only loads, stores and bit casts see the bits.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from harness.emulated.refusals import cannot_run
from harness.emulated.triton_kernels.accesses import Accesses

#: The types that NumPy lacks, by Triton's names.
_NARROW = {"bf16": torch.bfloat16, "fp8e5": torch.float8_e5m2, "fp8e4nv": torch.float8_e4m3fn}
_FLOATS = _NARROW | {"fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)

_numpy_dtype = interpreter._get_np_dtype
_fits = interpreter._validate_np_data_size


def _is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in _NARROW


def _held_as(dtype: Any) -> np.dtype:
    if _is_narrow(dtype):
        return np.dtype(np.float32)
    if not dtype.scalar.is_ptr() and dtype.scalar.is_fp8():
        raise cannot_run(f"tl.{dtype.scalar.name}")
    return _numpy_dtype(dtype)


def _rounded(values: np.ndarray, dtype: Any, to_integer: Any = np.rint) -> np.ndarray:
    """To a multiple of the type's spacing at each value. A result may be beyond its range."""
    limits = torch.finfo(_FLOATS[dtype.name])
    values = values.astype(np.float64)
    binade = np.ldexp(0.5, np.frexp(values)[1])
    spacing = limits.eps * np.maximum(binade, limits.smallest_normal)
    return np.asarray(to_integer(values / spacing) * spacing)


def _round_result(handle: Any) -> None:
    if _is_narrow(handle.dtype):
        handle.data = _rounded(handle.data, handle.dtype.scalar).astype(np.float32)


def _convert_float(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
    held_as = _held_as(target)
    if target.is_fp8():  # a GPU's conversion saturates
        largest = torch.finfo(_FLOATS[target.name]).max
        values = np.clip(values, -largest, largest)
    to_integer = np.trunc if rounding == ir.ROUNDING_MODE.RTZ else np.rint
    return _rounded(values, target, to_integer).astype(held_as)


def _bits_type(dtype: Any) -> Any:
    return tl.dtype(f"int{dtype.scalar.primitive_bitwidth}")


def _as_stored(handle: Any) -> Any:
    if not _is_narrow(handle.dtype):
        return handle
    values = torch.from_numpy(handle.data.copy()).to(_NARROW[handle.dtype.scalar.name])
    bits = _bits_type(handle.dtype)
    return TensorHandle(values.view(getattr(torch, bits.name)).numpy(), bits)


def _from_stored(data: np.ndarray, dtype: Any) -> Any:
    if not _is_narrow(dtype):
        return TensorHandle(data.view(_held_as(dtype)), dtype)
    values = torch.from_numpy(data.copy()).view(_NARROW[dtype.name])
    return TensorHandle(values.float().numpy(), dtype)


def _stored_type(pointers: Any) -> Any:
    dtype = pointers.get_element_ty()
    return _bits_type(dtype) if _is_narrow(dtype) else dtype


def _mask_data(mask: Any) -> np.ndarray:
    """Block pointers give a plain array."""
    return mask if isinstance(mask, np.ndarray) else mask.data


# Of libdevice's functions, those that torch has under another name or not at all.
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    "fabs": torch.abs,
    "llabs": torch.abs,
    "powi": torch.pow,
    "rint": torch.round,
    "llrint": torch.round,
    "nearbyint": torch.round,
    "round": lambda x: torch.trunc(x.double() + 0.5 * x.sign()),
    "llround": lambda x: torch.trunc(x.double() + 0.5 * x.sign()),
    "float2int": torch.round,
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "fma": lambda x, y, z: x.double() * y + z,
    "fadd": torch.add,
    "fsub": torch.sub,
    "fmul": torch.mul,
    "fdiv": torch.div,
    "fdivide": torch.div,
    "frcp": torch.reciprocal,
    "fsqrt": torch.sqrt,
    "frsqrt": torch.rsqrt,
    "saturate": lambda x: x.nan_to_num(0).clamp(0, 1),
    "finite": torch.isfinite,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "erfcx": torch.special.erfcx,
}
_SAME_IN_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 "
    "expm1 floor fmod hypot isfinite isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow "
    "rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE |= {name: getattr(torch, name) for name in _SAME_IN_TORCH.split()}


def _libdevice_function(symbol: str) -> Callable[..., torch.Tensor]:
    """A last `f` or `d` is the precision, and `_rn` is the usual rounding."""
    name = re.sub(r"^__nv_(fast_)?|_rn$", "", symbol)
    if name not in _LIBDEVICE and name.endswith(("f", "d")):
        name = name[:-1]
    if name not in _LIBDEVICE:
        raise cannot_run(symbol, "Use a function of triton.language, or run this on a real GPU")
    return _LIBDEVICE[name]


class Builder(InterpreterBuilder):
    """The releases of Triton differ in the last arguments of these, which are hints."""

    #: Of the launch that is running.
    accesses: Accesses | None = None

    def _record(self, pointers: Any, mask: np.ndarray, *, writes: bool) -> np.ndarray:
        """Returns which reads are out of bounds."""
        if self.accesses is None:
            return np.zeros(pointers.data.shape, bool)
        size = _held_as(_stored_type(pointers)).itemsize
        outside = self.accesses.record(pointers.data, mask, size, writes=writes)
        if writes and outside.any():
            raise RuntimeError(
                "CUDA error: an illegal memory access was encountered: "
                "a Triton kernel writes outside the tensors that it was given"
            )
        return outside

    def create_masked_load(
        self, pointers: Any, mask: Any, other: Any, *hints: Any, **named_hints: Any
    ) -> Any:
        """A GPU seldom faults on a read just out of bounds. It gives junk, and here NaN or -1."""
        mask, dtype = _mask_data(mask), _held_as(_stored_type(pointers))
        outside = self._record(pointers, mask, writes=False)
        default = np.zeros(outside.shape, dtype)
        if other is not None:
            default[...] = _as_stored(other).data
        default.view(f"i{dtype.itemsize}")[outside] = -1
        data = interpreter._interpreter.load(pointers.data, mask & ~outside, default, dtype)
        return _from_stored(data, pointers.get_element_ty())

    def create_masked_store(
        self, pointers: Any, value: Any, mask: Any, *hints: Any, **named_hints: Any
    ) -> None:
        self._record(pointers, _mask_data(mask), writes=True)
        interpreter._interpreter.store(pointers.data, _as_stored(value).data, _mask_data(mask))

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, *hints: Any) -> Any:
        self._record(pointers, np.ones(pointers.data.shape, bool), writes=True)
        old = super().create_atomic_cas(pointers, _as_stored(expected), _as_stored(value), *hints)
        return _from_stored(old.data, value.dtype.scalar)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *hints: Any) -> Any:
        self._record(pointers, mask.data, writes=True)
        if not _is_narrow(value.dtype):
            return super().create_atomic_rmw(op, pointers, value, mask, *hints)
        # Triton has only the sum for these. Two lanes may add to the same address.
        olds = np.zeros_like(value.data)
        for lane in map(tuple, np.argwhere(mask.data)):
            pointer = TensorHandle(pointers.data[lane].reshape(1), pointers.dtype)
            old = self.create_masked_load(pointer, np.array([True]), None).data
            total = TensorHandle(old + value.data[lane], value.dtype)
            self.create_masked_store(pointer, total, np.array([True]))
            olds[lane] = old[0]
        return TensorHandle(olds, value.dtype)

    def create_bitcast(self, source: Any, target: Any) -> Any:
        return _from_stored(_as_stored(source).data, target.scalar)

    def create_int_to_ptr(self, source: Any, target: Any) -> Any:
        if self.accesses:
            self.accesses.makes_pointers = True
        return self.create_bitcast(source, target)

    def get_bf16(self, value: float) -> Any:
        return TensorHandle(np.array([value]), tl.bfloat16)

    def binary_op(self, left: Any, right: Any, op: Any) -> Any:
        if op in _COMPARISONS:  # the interpreter gives their results the operands' type
            return TensorHandle(op(left.data, right.data), tl.int1)
        if left.data.dtype == bool and op in (np.add, np.subtract):  # one bit wraps around
            op = np.bitwise_xor
        return super().binary_op(left, right, op)

    def create_fabs(self, value: Any) -> Any:
        return self.unary_op(value, np.abs)

    # By default, these three pass over a NaN on a GPU.
    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, value: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        if propagate_nan == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(value, low), high)
        return super().create_clampf(value, low, high, propagate_nan)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: Any, result_type: Any, is_pure: bool
    ) -> Any:
        tensors = [torch.from_numpy(operand.data.copy()) for operand in operands]
        result = _libdevice_function(symbol)(*tensors).numpy()
        return TensorHandle(result.astype(_held_as(result_type)), result_type.scalar)

    def _refuse(self, name: str, *args: Any, **kwargs: Any) -> None:
        raise cannot_run(name)

    create_inline_asm = functools.partialmethod(_refuse, "tl.inline_asm_elementwise")
    create_dot_scaled = functools.partialmethod(_refuse, "tl.dot_scaled")


def install(module: Any) -> None:
    module._get_np_dtype = _held_as
    module._validate_np_data_size = lambda data, dtype: _is_narrow(dtype) or _fits(data, dtype)
    module._convert_float = _convert_float
    TensorHandle.__post_init__ = _round_result
    module.interpreter_builder.__class__ = Builder  # others already refer to this object
