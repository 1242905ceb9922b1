"""DeepSpeed's fused CUDA optimizers, in torch's ops on emulated GPUs.

Each function takes the arguments of the compiled one, and follows its source in csrc/adam,
csrc/lion or csrc/lamb.
"""

import functools
import math
from types import SimpleNamespace

import torch
from torch import Tensor

from harness.engines.standins import multi_tensor
from harness.engines.standins.multi_tensor import TensorLists, c_float

# Adam and Lion are compiled for these, with all of their tensors in the same one.
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# LAMB's weights and moments have a dtype that goes by the gradient's.
_LAMB_STATE_DTYPES = {
    torch.float16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


def lion(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    """The lists are gradients, weights and moments."""
    name = "multi_tensor_lion"
    lists = multi_tensor.checked(name, noop_flag, lists, [(dtype,) * 3 for dtype in _DTYPES])
    lr, beta1, beta2, weight_decay = map(c_float, (lr, beta1, beta2, weight_decay))
    with multi_tensor.launch(name, reads=lists[:1], writes=lists[1:]):
        for gradient, weight, moment in zip(*lists, strict=True):
            blend = beta1 * moment.float() + (1 - beta1) * gradient.float()
            # The kernel takes no sign: where the blend is zero or NaN, the weight grows.
            change = torch.where(blend > 0, -lr, lr)
            weight.copy_(weight.float() * (1 - lr * weight_decay) + change)
            moment.copy_(beta2 * moment.float() + (1 - beta2) * gradient.float())


def _check_lamb(gradient: Tensor, state: list[Tensor], copies: list[Tensor]) -> None:
    for tensor in (gradient, *state, *copies):
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise RuntimeError("lamb expected contiguous CUDA tensors")
        if tensor.numel() != gradient.numel():
            raise RuntimeError("lamb got tensors of different sizes")
    if gradient.dtype not in _LAMB_STATE_DTYPES:
        raise NotImplementedError(f"lamb is not implemented for {gradient.dtype}")
    if any(tensor.dtype != _LAMB_STATE_DTYPES[gradient.dtype] for tensor in state):
        wanted = _LAMB_STATE_DTYPES[gradient.dtype]
        raise RuntimeError(f"lamb expected weights and moments in {wanted}")
    if gradient.dtype == torch.float16 and any(copy.dtype != gradient.dtype for copy in copies):
        raise RuntimeError(f"lamb expected the weights' copy in {gradient.dtype}")


def lamb(
    weight: Tensor,
    weight_copy: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    gradient: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Tensor:
    """Steps one tensor, and returns its trust ratio. Mode 0 has `eps` under the square root.

    Unlike Apex's LAMB, it corrects the bias in the step's size, and not in its direction. It writes
    `weight_copy` only for an fp16 gradient.
    """
    state = [weight, exp_avg, exp_avg_sq]
    copies = [weight_copy] if weight_copy.numel() else []
    _check_lamb(gradient, state, copies)
    if gradient.dtype != torch.float16:
        copies = []
    lr, beta1, beta2, eps = map(c_float, (lr, beta1, beta2, eps))
    grad_scale, weight_decay = c_float(grad_scale), c_float(weight_decay)
    if bias_correction == 1:
        lr *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
    gradient, weight, exp_avg, exp_avg_sq, *copies = (
        tensor.data.view(-1) for tensor in (gradient, *state, *copies)
    )

    ratio = weight.new_empty(1)
    with multi_tensor.launch("lamb", reads=[[gradient]], writes=[state, copies, [ratio]]):
        gradient = gradient.to(weight.dtype) / grad_scale
        exp_avg.copy_(beta1 * exp_avg + (1 - beta1) * gradient)
        exp_avg_sq.copy_(beta2 * exp_avg_sq + (1 - beta2) * gradient * gradient)
        if mode == 0:
            denominator = (exp_avg_sq + eps).float().sqrt()
        else:
            denominator = exp_avg_sq.float().sqrt() + eps
        direction = exp_avg / denominator + weight_decay * weight

        weight_norm, direction_norm = weight.norm(), direction.norm()
        bounded = (weight_norm / direction_norm).clamp(max=max_coeff).clamp(min=min_coeff)
        ratio.copy_(torch.where((weight_norm != 0) & (direction_norm != 0), bounded, 1.0))
        weight.sub_(lr * ratio * direction)
        for copy in copies:
            copy.copy_(weight)
    return ratio


_adam = functools.partial(multi_tensor.adam, dtypes=[(dtype,) * 4 for dtype in _DTYPES])

#: By the name of its builder, each optimizer and what stands in for its compiled module.
MODULES = {
    "fused_adam": ("Adam", SimpleNamespace(multi_tensor_adam=_adam)),
    "fused_lion": ("Lion", SimpleNamespace(multi_tensor_lion=lion)),
    "fused_lamb": ("LAMB", SimpleNamespace(lamb=lamb)),
}
