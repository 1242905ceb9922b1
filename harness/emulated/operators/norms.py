"""The steps of `SyncBatchNorm`, and the fused RMS norm by torch's own decomposition."""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from harness.emulated.operators.kernels import find_operator, serves


def _widened(tensor: Tensor) -> Tensor:
    """Statistics are kept in fp32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


@serves("batch_norm_stats")
def _statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


@serves("batch_norm_gather_stats_with_counts", ignoring=("input",))
def _joined_statistics(
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`mean` and `invstd` have a row for each rank."""
    counts = counts.to(mean.dtype)[:, None]
    total = counts.sum()
    joined_mean = (counts * mean).sum(0) / total
    squares = (counts * (invstd**-2 - eps + (mean - joined_mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * _widened(running_mean) + momentum * joined_mean)
    if running_var is not None:
        running_var.copy_((1 - momentum) * _widened(running_var) + momentum * squares / (total - 1))
    return joined_mean, (squares / total + eps).rsqrt()


@serves("batch_norm_gather_stats", ignoring=("input",))
def _joined_statistics_of_equal_batches(
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    count: int,
) -> tuple[Tensor, Tensor]:
    counts = torch.full((len(mean),), count)
    return _joined_statistics(mean, invstd, running_mean, running_var, momentum, eps, counts)


@serves("batch_norm_elemt", "batch_norm_elemt.out", ignoring=("eps",))
def _normalized(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    factor = invstd if weight is None else invstd * weight
    result = (_widened(input) - _by_channel(mean, input)) * _by_channel(factor, input)
    if bias is not None:
        result += _by_channel(bias, input)
    return result.to(input.dtype)


@serves("batch_norm_backward_reduce")
def _gradient_sums(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor | None, ...]:
    is_channels_last = all(each.movedim(1, -1).is_contiguous() for each in (input, grad_out))

    def total(terms: Tensor) -> Tensor:
        dims = _all_but_channels(input)
        if is_channels_last:
            return terms.sum(dims)
        # CUDA's other kernel passes its terms and its partial sums through the input's dtype.
        return terms.to(input.dtype).sum(dims).to(terms.dtype)

    plain_sum = total(_widened(grad_out))
    centered_sum = total(_widened(grad_out) * (input - _by_channel(mean, input)))
    dtype = mean.dtype if weight is None else weight.dtype
    return (
        plain_sum if input_g else None,
        centered_sum if input_g else None,
        (centered_sum * invstd).to(dtype) if weight_g else None,
        plain_sum.to(dtype, copy=True) if bias_g else None,
    )


@serves("batch_norm_backward_elemt")
def _input_gradient(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.sum()
    centered = _widened(input) - _by_channel(mean, input)
    through_variance = centered * _by_channel(invstd**2 * sum_dy_xmu / total, input)
    gradient = grad_out - _by_channel(sum_dy / total, input) - through_variance
    factor = invstd if weight is None else invstd * weight
    return (gradient * _by_channel(factor, input)).to(input.dtype)


@serves("_fused_rms_norm")
def _rms_norm(input: Tensor, normalized_shape: list[int], weight: Any, eps: Any) -> Any:
    decomposed = decomposition_table[find_operator("_fused_rms_norm")]
    return decomposed(input, normalized_shape, weight, eps)


@serves("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Any,
    output_mask: list[bool],
) -> Any:
    decomposed = decomposition_table[find_operator("_fused_rms_norm_backward")]
    return decomposed(grad_out, input, normalized_shape, rstd, weight, output_mask)
