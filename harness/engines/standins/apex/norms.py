"""`fused_layer_norm_cuda` and `fast_layer_norm`: the kernels of Apex's layer and RMS norms.

A forward pass returns each row's statistics, which its backward pass takes again. With
`memory_efficient`, the backward pass gets the output in place of the input, and recovers the
normalized values by undoing the weight and the bias.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from harness.engines.standins.multi_tensor import launch

Shape = Sequence[int]

_FAST_SIZES = {768, 1024, 1536, 2048, 2304, 3072, 3840, 4096, 5120, 6144, 8192, 10240, 12288}
_FAST_SIZES |= {12800, 14336, 15360, 16384, 18432, 20480, 24576, 25600, 30720, 32768, 40960}
_FAST_SIZES |= {49152, 65536}


def _check(name: str, x: Tensor, shape: Shape, parameters: Sequence[Tensor]) -> None:
    for tensor in [x, *parameters]:
        if not tensor.is_cuda or tensor.device != x.device:
            raise RuntimeError(f"{name} expected CUDA tensors on one device, not {tensor.device}")
        if not tensor.is_contiguous():
            raise RuntimeError(f"{name} got a tensor that is not contiguous")
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"{name} cannot normalize a {list(x.shape)} over {list(shape)}")
    for parameter in parameters:
        if parameter.shape != tuple(shape) or parameter.dtype != parameters[0].dtype:
            raise RuntimeError(f"{name} expected a weight and bias of {list(shape)}, in one dtype")

    # The parameters may be in a lower precision than the input, but not in a higher one.
    dtype = parameters[0].dtype if parameters else x.dtype
    is_lower = dtype.is_floating_point and dtype.itemsize < x.dtype.itemsize
    if not (x.is_floating_point() and (dtype == x.dtype or is_lower)):
        raise RuntimeError(f"{name} is not implemented for a {x.dtype} with a {dtype} weight")


def _forward(
    x: Tensor, shape: Shape, parameters: Sequence[Tensor], eps: float, centers: bool
) -> list[Tensor]:
    """The parameters are none, a weight, or a weight and a bias. The output has their dtype."""
    name = "fused_layer_norm" if centers else "fused_rms_norm"
    _check(name, x, shape, parameters)
    row_count, width = math.prod(x.shape[: -len(shape)]), math.prod(shape)
    precise = torch.promote_types(x.dtype, torch.float32)
    output = x.new_empty(x.shape, dtype=parameters[0].dtype if parameters else x.dtype)
    mean, inverse_std = (x.new_empty(row_count, dtype=precise) for _ in range(2))
    results = [output, mean, inverse_std] if centers else [output, inverse_std]

    with launch(name, reads=[[x], parameters], writes=[results]):
        rows = x.view(row_count, width).to(precise)
        if centers:
            mean.copy_(rows.mean(dim=1))
            rows = rows - mean[:, None]
        inverse_std.copy_((rows.square().mean(dim=1) + eps).rsqrt())
        rows = rows * inverse_std[:, None]
        if parameters:
            rows = rows * parameters[0].view(width)
        if len(parameters) == 2:
            rows = rows + parameters[1].view(width)
        output.copy_(rows.view(x.shape))
    return results


def _backward(
    grad_output: Tensor,
    mean: Tensor | None,
    inverse_std: Tensor,
    saved: Tensor,
    shape: Shape,
    parameters: Sequence[Tensor],
    eps: float,
    saved_the_output: bool,
    centers: bool,
) -> list[Tensor]:
    """Returns the gradients of the input and of each parameter."""
    name = "fused_layer_norm_backward" if centers else "fused_rms_norm_backward"
    _check(name, saved, shape, parameters)
    _check(name, grad_output, shape, parameters)
    row_count, width = inverse_std.numel(), math.prod(shape)
    gradients = [tensor.new_empty(tensor.shape) for tensor in [saved, *parameters]]
    statistics = [inverse_std] if mean is None else [mean, inverse_std]

    with launch(name, reads=[[grad_output, saved], statistics, parameters], writes=[gradients]):
        incoming = grad_output.view(row_count, width).to(inverse_std.dtype)
        normalized = saved.view(row_count, width).to(inverse_std.dtype)
        if not saved_the_output:
            if mean is not None:
                normalized = normalized - mean[:, None]
            normalized = normalized * inverse_std[:, None]
        elif parameters:
            if len(parameters) == 2:
                normalized = normalized - parameters[1].view(width)
            weight = parameters[0].view(width)
            normalized = normalized / weight.abs().clamp(min=eps).copysign(weight)

        if len(parameters) == 2:
            gradients[2].copy_(incoming.sum(dim=0).view(shape))
        if parameters:
            gradients[1].copy_((incoming * normalized).sum(dim=0).view(shape))
            incoming = incoming * parameters[0].view(width)
        outgoing = incoming - normalized * (incoming * normalized).mean(dim=1, keepdim=True)
        if centers:
            outgoing = outgoing - incoming.mean(dim=1, keepdim=True)
        gradients[0].copy_((outgoing * inverse_std[:, None]).view(saved.shape))
    return gradients


def _require_one_dtype(x: Tensor, weight: Tensor) -> None:
    if x.dtype != weight.dtype:
        raise RuntimeError(f"expected scalar type {x.dtype} but found {weight.dtype}")


def layer_norm(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, [], eps, centers=True)


def mixed_layer_norm(
    x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    return _forward(x, shape, [weight, bias], eps, centers=True)


def affine_layer_norm(
    x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    _require_one_dtype(x, weight)
    return mixed_layer_norm(x, shape, weight, bias, eps)


def rms_norm(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, [], eps, centers=False)


def mixed_rms_norm(x: Tensor, shape: Shape, weight: Tensor, eps: float) -> list[Tensor]:
    return _forward(x, shape, [weight], eps, centers=False)


def affine_rms_norm(x: Tensor, shape: Shape, weight: Tensor, eps: float) -> list[Tensor]:
    _require_one_dtype(x, weight)
    return mixed_rms_norm(x, shape, weight, eps)


# Apex's older releases do not pass `memory_efficient`.


def layer_norm_backward(
    grad_output: Tensor,
    mean: Tensor | None,
    inverse_std: Tensor,
    saved: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    arguments = grad_output, mean, inverse_std, saved, shape
    return _backward(*arguments, [], eps, memory_efficient, centers=True)[0]


def affine_layer_norm_backward(
    grad_output: Tensor,
    mean: Tensor | None,
    inverse_std: Tensor,
    saved: Tensor,
    shape: Shape,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    arguments = grad_output, mean, inverse_std, saved, shape
    return _backward(*arguments, [weight, bias], eps, memory_efficient, centers=True)


def rms_norm_backward(
    grad_output: Tensor,
    inverse_std: Tensor,
    saved: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    arguments = grad_output, None, inverse_std, saved, shape
    return _backward(*arguments, [], eps, memory_efficient, centers=False)[0]


def affine_rms_norm_backward(
    grad_output: Tensor,
    inverse_std: Tensor,
    saved: Tensor,
    shape: Shape,
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    arguments = grad_output, None, inverse_std, saved, shape
    return _backward(*arguments, [weight], eps, memory_efficient, centers=False)


def fast_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    if x.dim() != 2 or x.shape[1] not in _FAST_SIZES or x.dtype == torch.float64:
        raise RuntimeError(f"Unsupported hidden_size or types: a {x.dtype} of {list(x.shape)}")
    return mixed_layer_norm(x, x.shape[1:], weight, bias, eps)


def fast_backward(
    grad_output: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    inverse_std: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """The last two results are partial sums of the parameters' gradients. Here there is one."""
    parameters = [weight, torch.zeros_like(weight) if bias is None else bias]
    arguments = grad_output, mean, inverse_std, saved, weight.shape
    gradients = _backward(*arguments, parameters, 0.0, memory_efficient, centers=True)
    return [*gradients, *(gradient.float()[None] for gradient in gradients[1:])]


fused_layer_norm_cuda = {
    "forward": layer_norm,
    "forward_affine": affine_layer_norm,
    "forward_affine_mixed_dtypes": mixed_layer_norm,
    "backward": layer_norm_backward,
    "backward_affine": affine_layer_norm_backward,
    "rms_forward": rms_norm,
    "rms_forward_affine": affine_rms_norm,
    "rms_forward_affine_mixed_dtypes": mixed_rms_norm,
    "rms_backward": rms_norm_backward,
    "rms_backward_affine": affine_rms_norm_backward,
}
fast_layer_norm = {"ln_fwd": fast_forward, "ln_bwd": fast_backward}
