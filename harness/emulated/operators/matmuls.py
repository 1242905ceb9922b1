"""Matrix products with an `out_dtype`, in groups, and of scaled 8-bit or 4-bit floats.

A scaled product multiplies each operand by its scales, and then works in fp32. Shapes and strides
are left to torch's meta kernels to check, which know CUDA's rules.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from harness.emulated.operators.kernels import serves
from harness.emulated.refusals import cannot_run

_aten = torch.ops.aten

# torch's `ScalingType`.
_TENSORWISE, _ROWWISE, _BLOCKS_1X16, _BLOCKS_1X32, _BLOCKS_1X128, _BLOCKS_128X128 = range(6)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _in_dtype(first: Tensor, second: Tensor, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if first.dtype != second.dtype:
        raise RuntimeError(f"input dtypes must be the same, not {first.dtype} and {second.dtype}")
    widens = out_dtype == torch.float32 and first.dtype in (torch.float16, torch.bfloat16)
    if out_dtype != first.dtype and not widens:
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return first.to(out_dtype), second.to(out_dtype)


def _added(term: Tensor, factor: Tensor, out_dtype: torch.dtype) -> Tensor:
    if term.dtype not in (factor.dtype, out_dtype):
        raise RuntimeError("self dtype must match either out_dtype or the matrices' dtype")
    return term.to(out_dtype)


@serves("mm.dtype", "mm.dtype_out")
def _mm(input: Tensor, mat2: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch.mm(*_in_dtype(input, mat2, out_dtype))


@serves("bmm.dtype", "bmm.dtype_out")
def _bmm(input: Tensor, mat2: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch.bmm(*_in_dtype(input, mat2, out_dtype))


@serves("addmm.dtype", "addmm.dtype_out")
def _addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, out_dtype: torch.dtype, beta: Any, alpha: Any
) -> Tensor:
    factors = _in_dtype(mat1, mat2, out_dtype)
    return torch.addmm(_added(input, mat1, out_dtype), *factors, beta=beta, alpha=alpha)


@serves("baddbmm.dtype", "baddbmm.dtype_out")
def _baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, out_dtype: torch.dtype, beta: Any, alpha: Any
) -> Tensor:
    factors = _in_dtype(batch1, batch2, out_dtype)
    return torch.baddbmm(_added(input, batch1, out_dtype), *factors, beta=beta, alpha=alpha)


@serves("_grouped_mm")
def _grouped_mm(input: Tensor, mat2: Tensor, offs: Any, bias: Any, out_dtype: Any) -> Tensor:
    """As one kernel. torch's fallback fetches the offsets, and that wait would hide races."""
    if input.data_ptr() % 16 or mat2.data_ptr() % 16:
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    return _aten._grouped_mm(input, mat2, offs, bias, out_dtype)


def _checked_as_on_cuda(operator: Any, *arguments: Any) -> Tensor:
    """An empty result, in the layout that CUDA's has."""

    def without_data(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    result = operator(*tree_map_only(Tensor, without_data, arguments))
    return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype)


def _decoded(rows: Tensor) -> Tensor:
    """A byte of 4-bit floats holds two neighbours of a row, the first in its low bits."""
    if rows.dtype != torch.float4_e2m1fn_x2:
        return rows.float()
    codes = rows.view(torch.uint8).long()
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([codes % 16, codes // 16], -1)].flatten(
        1
    )


def _unswizzled(scale: Tensor, rows: int) -> Tensor:
    """cuBLAS takes block scales in tiles of 128 rows by 4, with the rows of a tile interleaved."""
    tiles = scale.float().reshape(math.ceil(rows / 128), -1, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)


def _scaled_rows(rows: Tensor, scales: Sequence[Tensor], recipes: Sequence[int]) -> Tensor:
    """An operand whose rows run along the summed dimension, with scales as `scaled_mm` has them."""
    values = _decoded(rows)
    height, width = values.shape
    for scale, recipe in zip(scales, recipes, strict=True):
        if recipe in (_TENSORWISE, _ROWWISE):
            factors = scale.reshape(-1, 1)
        elif recipe == _BLOCKS_1X128:
            factors = scale.repeat_interleave(128, dim=1)
        elif recipe == _BLOCKS_128X128:
            factors = scale.T.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)
        else:
            block = 16 if recipe == _BLOCKS_1X16 else 32
            factors = _unswizzled(scale, height).repeat_interleave(block, dim=1)
        values = values * factors[:height, :width]
    return values


def _stored(out: Tensor, product: Tensor, bias: Tensor | None, factor: Tensor | None) -> Tensor:
    if bias is not None:
        if out.dtype == torch.float32 and bias.dtype != torch.float32:
            raise RuntimeError("Bias is not supported when out_dtype is set to Float32")
        product = product + bias
    if out.element_size() == 1:  # only such a result is scaled, and it saturates
        largest = torch.finfo(out.dtype).max
        product = (product if factor is None else product * factor).clamp(-largest, largest)
    return out.copy_(product)


def _refuse_two_e5m2(first: Tensor, second: Tensor) -> None:
    if first.dtype == second.dtype == torch.float8_e5m2:
        raise RuntimeError("Multiplication of two Float8_e5m2 matrices is not supported")


def _recipe_of(scale: Tensor, rows: Tensor) -> tuple[list[Tensor], list[int]]:
    """The older operator tells it by the scale's dtype and shape."""
    if scale.dtype != torch.float32:
        return [scale], [_BLOCKS_1X16 if scale.dtype == torch.float8_e4m3fn else _BLOCKS_1X32]
    if scale.numel() == 1:
        return [scale], [_TENSORWISE]
    if scale.shape == (rows.size(0), 1):
        return [scale], [_ROWWISE]
    if scale.size(0) == rows.size(0):
        return [scale], [_BLOCKS_1X128]
    return [scale.T], [_BLOCKS_128X128]


@serves("_scaled_mm", "_scaled_mm.out", ignoring=("use_fast_accum",))
def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    _refuse_two_e5m2(input, mat2)
    out = _checked_as_on_cuda(
        _aten._scaled_mm, input, mat2, scale_a, scale_b, bias, None, out_dtype
    )
    if scale_b.dtype == torch.float32 and scale_b.dim() == 2:
        scale_b = scale_b.T
    first = _scaled_rows(input, *_recipe_of(scale_a, input))
    second = _scaled_rows(mat2.T, *_recipe_of(scale_b, mat2.T))
    return _stored(out, first @ second.T, bias, scale_result)


@serves("_scaled_mm_v2", "_scaled_mm_v2.out", ignoring=("use_fast_accum",))
def _scaled_mm_v2(
    input: Tensor,
    mat2: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    _refuse_two_e5m2(input, mat2)
    scaling = scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b
    out = _checked_as_on_cuda(_aten._scaled_mm_v2, input, mat2, *scaling, bias, out_dtype)
    first, second = _scaled_rows(input, scale_a, recipe_a), _scaled_rows(mat2.T, scale_b, recipe_b)
    return _stored(out, first @ second.T, bias, None)


@serves("_scaled_grouped_mm", ignoring=("use_fast_accum",))
def _scaled_grouped_mm(
    input: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Any, out_dtype: Any
) -> Tensor:
    """Each row of the first operand has a scale, and each column of the second."""
    if scale_a.dtype != torch.float32:
        advice = "Scale by rows, or use a real GPU"
        raise cannot_run(f"aten::_scaled_grouped_mm[{scale_a.dtype}]", advice)
    arguments = input, mat2, scale_a, scale_b, offs, None, None, out_dtype
    out = _checked_as_on_cuda(_aten._scaled_grouped_mm, *arguments)
    if input.dim() == mat2.dim() == 2:  # the groups split the sum, and each has its own scales
        scales_a, scales_b = scale_a.view(len(offs), -1, 1), scale_b.view(len(offs), 1, -1)
        for group, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
            product = input[:, start:end].float() @ mat2[start:end].float()
            out[group] = product * scales_a[group] * scales_b[group]
        return out
    first, second = input.float() * scale_a[..., :, None], mat2.float() * scale_b[..., None, :]
    return out.copy_(_aten._grouped_mm(first, second, offs))


@serves("_scaled_grouped_mm_v2", ignoring=("use_fast_accum", "swizzle_a", "swizzle_b"))
def _scaled_grouped_mm_v2(
    input: Tensor,
    mat2: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    offs: Any,
    out_dtype: Any,
) -> Tensor:
    if not recipe_a == recipe_b == [_ROWWISE]:
        raise cannot_run("aten::_scaled_grouped_mm_v2[blocks]", "Scale by rows, or use a real GPU")
    return _scaled_grouped_mm(input, mat2, scale_a[0], scale_b[0], offs, out_dtype)
