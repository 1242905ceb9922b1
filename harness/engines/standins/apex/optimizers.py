"""`amp_C`: the multi-tensor kernels of Apex's fused optimizers, and of its gradient clipping."""

import itertools
from functools import partial

import torch
from torch import Tensor

from harness.engines.standins import multi_tensor
from harness.engines.standins.multi_tensor import (
    AdamSettings,
    TensorLists,
    c_float,
    checked,
    flag_unless_finite,
    launch,
    require_scalar,
    store,
)

FP64, FP32, FP16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16

_ANY_ONE = [(FP32,), (FP16,), (BF16,)]
_ANY_TWO = list(itertools.product([FP32, FP16, BF16], repeat=2))
_ADAM = [(dtype, dtype, FP32, FP32) for dtype in (FP64, FP32, FP16, BF16)]
_ADAM_WITH_MASTER = [(*dtypes, FP32) for dtypes in _ADAM]
_SGD = [(FP16, FP16, FP16), (FP32, FP32, FP32), (FP16, FP32, FP32, FP16), (FP32, FP32, FP32, FP16)]
_LAMB = [(FP32,) * 4, (FP16,) * 4]
_LAMB_WITH_MASTER = [(dtype, FP32, FP32, FP32, dtype) for dtype in (FP32, FP16, BF16)]
_THREE_ALIKE = [(dtype,) * 3 for dtype in (FP64, FP32, FP16)]


def capturable_adam(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
    *,
    dtypes: multi_tensor.Dtypes,
) -> None:
    """It unscales the gradients in place, and skips the step if the flag is set.

    A fifth list holds fp32 master weights. Those are then stepped, and copied to the weights.
    """
    name = "multi_tensor_adam_capturable"
    lists = checked(name, noop_flag, lists, dtypes)
    for scalar, dtype in [(lr, FP32), (step, torch.int32), (inv_scale, FP32)]:
        require_scalar(name, scalar, dtype, lists[0][0].device)
    settings = AdamSettings(
        beta1,
        beta2,
        eps,
        step=step,
        decouples_decay=mode != 0,
        corrects_bias=bias_correction == 1,
        weight_decay=weight_decay,
    )
    with launch(name, reads=[[noop_flag, lr, step, inv_scale]], writes=lists):
        for gradient, weight, exp_avg, exp_avg_sq, *masters in zip(*lists, strict=True):
            unscaled = gradient.float() * inv_scale
            store(gradient, unscaled, unless=noop_flag)
            stepped = masters[0] if masters else weight
            moments = [exp_avg, exp_avg_sq]
            multi_tensor.adam_step(settings, lr, unscaled, stepped, moments, unless=noop_flag)
            if masters:
                store(weight, stepped, unless=noop_flag)


def mixed_precision_lamb(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: Tensor,
    use_nvlamb: bool | None,
    found_inf: Tensor,
    inv_scale: Tensor,
) -> None:
    """A fifth list holds copies of the weights. The flag skips the step; `found_inf` is unused."""
    name = "multi_tensor_lamb_mp"
    lists = checked(name, noop_flag, lists, _LAMB + _LAMB_WITH_MASTER)
    scalars = [lr, global_grad_norm, max_grad_norm, inv_scale]
    for scalar in scalars:
        require_scalar(name, scalar, FP32, lists[0][0].device)
    require_scalar(name, step, torch.int32, lists[0][0].device)
    settings = AdamSettings(
        beta1,
        beta2,
        eps,
        step=step,
        decouples_decay=mode != 0,
        corrects_bias=bias_correction == 1,
        weight_decay=weight_decay,
        averages_gradients=grad_averaging == 1,
    )
    with launch(name, reads=[[noop_flag, step, *scalars]], writes=lists):
        factor = inv_scale * multi_tensor.clipping_factor(global_grad_norm, max_grad_norm)
        for tensors in zip(*lists, strict=True):
            multi_tensor.lamb_step(
                settings, lr, tensors[:4], factor, bool(use_nvlamb), noop_flag, unless=noop_flag
            )
            for copy in tensors[4:]:
                store(copy, tensors[1], unless=noop_flag)


def adagrad(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    lr: float,
    eps: float,
    mode: int,
    weight_decay: float,
) -> None:
    """The lists are gradients, weights and sums of squares. Mode 1 decouples the decay."""
    name = "multi_tensor_adagrad"
    lists = checked(name, noop_flag, lists, _THREE_ALIKE)
    lr, eps, weight_decay = map(c_float, (lr, eps, weight_decay))
    with launch(name, reads=lists[:1], writes=lists[1:]):
        for gradient, weight, squares in zip(*lists, strict=True):
            decay = weight_decay * weight.float()
            gradient = gradient.float() + decay if mode == 0 else gradient.float()
            new_squares = squares.float() + gradient * gradient
            direction = gradient / (new_squares.sqrt() + eps)
            if mode != 0:
                direction = direction + decay
            store(weight, weight.float() - lr * direction)
            store(squares, new_squares)


def novograd(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    running_norms: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    norm_type: int,
) -> None:
    """The lists are gradients, weights and means. Each gradient has one running norm.

    Norm type 0 is the largest magnitude. Mode 0 normalizes and decays before it averages.
    """
    name = "multi_tensor_novograd"
    lists = checked(name, noop_flag, lists, [(FP32,) * 3, (FP16,) * 3])
    require_scalar(name, running_norms, FP32, lists[0][0].device)
    lr, beta1, beta2, eps, weight_decay = map(c_float, (lr, beta1, beta2, eps, weight_decay))
    share = 1 - beta1 if grad_averaging == 1 else 1.0
    mean_correction, norm_correction = 1.0, 1.0
    if bias_correction == 1:
        mean_correction, norm_correction = 1 - beta1**step, (1 - beta2**step) ** 0.5

    with launch(name, reads=lists[:1], writes=[*lists[1:], [running_norms]]):
        for index, (gradient, weight, mean) in enumerate(zip(*lists, strict=True)):
            gradient, norm = gradient.float(), running_norms[index]
            if norm_type == 0:
                flag_unless_finite(noop_flag, gradient)
                store(norm, beta2 * norm + (1 - beta2) * gradient.abs().max())
            else:
                squares = multi_tensor.sum_of_squares(noop_flag, gradient)
                store(norm, (beta2 * norm * norm + (1 - beta2) * squares).sqrt())

            divisor, decay = norm / norm_correction + eps, weight_decay * weight.float()
            if mode == 0:
                new_mean = beta1 * mean.float() + share * (gradient / divisor + decay)
                direction = new_mean / mean_correction
            else:
                new_mean = beta1 * mean.float() + share * gradient
                direction = new_mean / mean_correction / divisor + decay
            store(weight, weight.float() - lr * direction)
            store(mean, new_mean)


def axpby(
    chunk_size: int, noop_flag: Tensor, lists: TensorLists, a: float, b: float, list_to_check: int
) -> None:
    """The lists are x, y and outputs. The flag tells of list 0 or 1, or with -1 of both."""
    name = "multi_tensor_axpby"
    lists = checked(name, noop_flag, lists, list(itertools.product([FP32, FP16], repeat=3)))
    a, b = c_float(a), c_float(b)
    with launch(name, reads=lists[:2], writes=lists[2:]):
        for x, y, output in zip(*lists, strict=True):
            for index, tensor in enumerate([x, y]):
                if list_to_check in (-1, index):
                    flag_unless_finite(noop_flag, tensor)
            store(output, a * x.float() + b * y.float())


l2norm = partial(multi_tensor.l2norm, dtypes=_ANY_ONE)
scale = partial(multi_tensor.scale, dtypes=_ANY_TWO)


def unscaled_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    inv_scale: Tensor,
    per_tensor: bool | None,
) -> tuple[Tensor, Tensor]:
    require_scalar("multi_tensor_unscale_l2norm", inv_scale, FP32, lists[0][0].device)
    return l2norm(chunk_size, noop_flag, lists, per_tensor, factor=inv_scale)


def l2norm_and_scale(
    chunk_size: int, noop_flag: Tensor, lists: TensorLists, factor: float, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    """The norms are those of the inputs."""
    norms = l2norm(chunk_size, noop_flag, lists[:1], per_tensor)
    scale(chunk_size, noop_flag, lists, factor)
    return norms


def update_loss_scale(
    loss_scale: Tensor,
    good_steps: Tensor,
    overflows_left: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """The scale backs off only once `hysteresis` steps in a row have overflowed."""
    name = "update_scale_hysteresis"
    state = [loss_scale, good_steps, overflows_left]
    dtypes = [FP32, torch.int32, torch.int32, FP32]
    for scalar, dtype in zip([*state, found_inf], dtypes, strict=True):
        require_scalar(name, scalar, dtype, loss_scale.device)

    with launch(name, reads=[[found_inf]], writes=[state]):
        overflowed = found_inf.view(-1)[0] != 0
        store(overflows_left, torch.where(overflowed, overflows_left - 1, hysteresis))
        store(good_steps, torch.where(overflowed, 0, good_steps + 1))
        backs_off = overflowed & (overflows_left.view(-1)[0] <= 0)
        is_due = ~overflowed & (good_steps.view(-1)[0] == growth_interval)
        grown = loss_scale * growth_factor
        store(loss_scale, torch.where(is_due & grown.isfinite(), grown, loss_scale))
        store(loss_scale, torch.where(backs_off, loss_scale * backoff_factor, loss_scale))
        good_steps.masked_fill_(is_due, 0)
    return loss_scale


amp_C = {
    "multi_tensor_adam": partial(multi_tensor.adam, dtypes=_ADAM),
    "multi_tensor_adam_capturable": partial(capturable_adam, dtypes=_ADAM),
    "multi_tensor_adam_capturable_master": partial(capturable_adam, dtypes=_ADAM_WITH_MASTER),
    "multi_tensor_sgd": partial(multi_tensor.sgd, dtypes=_SGD),
    "multi_tensor_lamb": partial(multi_tensor.lamb, dtypes=_LAMB),
    "multi_tensor_lamb_mp": mixed_precision_lamb,
    "multi_tensor_adagrad": adagrad,
    "multi_tensor_novograd": novograd,
    "multi_tensor_axpby": axpby,
    "multi_tensor_scale": scale,
    "multi_tensor_l2norm": l2norm,
    # While the flag is set, Apex's leaves its results unwritten. Any values will do for that.
    "multi_tensor_l2norm_mp": l2norm,
    "multi_tensor_l2norm_scale": l2norm_and_scale,
    "multi_tensor_unscale_l2norm": unscaled_l2norm,
    "update_scale_hysteresis": update_loss_scale,
    # No optimizer of Apex's calls these.
    "multi_tensor_lamb_stage1_cuda": None,
    "multi_tensor_lamb_stage2_cuda": None,
}
