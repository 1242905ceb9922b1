"""The multi-tensor CUDA kernels of Apex, DeepSpeed and ColossalAI, in torch's ops on emulated GPUs.

Such a kernel takes parallel lists of tensors, such as gradients, weights and moments, and goes
through them in one launch. It computes in fp32, whatever it reads and writes. Its `noop_flag` is an
int32 on the device: `scale` and `l2norm` set it when they meet an inf or a NaN, and `sgd` does
nothing while it is set. Nothing here waits for the device, because that would hide races.

The three libraries' bindings take the same positional arguments, and so do `adam`, `sgd`, `lamb`,
`l2norm` and `scale`. They differ in the dtypes that they are compiled for, so a library binds them
as in `functools.partial(multi_tensor.scale, dtypes=[(torch.half, torch.float)])`. Each tuple has a
dtype for each list. CUDA looks only at the first tensor of a list or two, and misreads the bytes of
any tensor of another dtype. Here that is an error.

A library's further kernels can be made from `checked`, `launch` and the functions that step one
tensor. Those take a number or a tensor on the device for each setting that may change between the
replays of a CUDA graph.
"""

import contextlib
import ctypes
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.emulated import races

TensorLists = Sequence[Sequence[Tensor]]
Dtypes = Collection[tuple[torch.dtype, ...]]
Scalar = float | Tensor

_DENSE_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def c_float(number: Any) -> float:
    """As a binding takes a `float`. If it is given a tensor, the CPU waits for the value."""
    return ctypes.c_float(float(number)).value


def checked(name: str, noop_flag: Tensor, lists: TensorLists, dtypes: Dtypes) -> list[list[Tensor]]:
    """Refuses what the kernel's launcher would, and returns each tensor's memory as a flat view.

    So elements are paired as they lie in memory, and autograd does not see the writes.
    """
    if len(lists) not in {len(accepted) for accepted in dtypes}:
        raise RuntimeError(f"{name} does not take {len(lists)} lists of tensors")
    if not lists[0]:
        raise RuntimeError(f"{name} was given no tensors")
    if len({len(tensors) for tensors in lists}) > 1:
        raise RuntimeError(f"{name} was given lists of different lengths")

    device = lists[0][0].device
    if device.type != "cuda":
        raise RuntimeError(f"{name} expected input to be on cuda, and got one on {device}")
    if noop_flag.dtype != torch.int32:
        raise RuntimeError(f"{name} expected an int32 flag, and got {noop_flag.dtype}")

    first_dtypes = tuple(tensors[0].dtype for tensors in lists)
    if first_dtypes not in dtypes:
        raise RuntimeError(f"{name} is not implemented for {first_dtypes}")
    for tensors in lists:
        for tensor, in_first_list in zip(tensors, lists[0], strict=True):
            if tensor.device != device:
                raise RuntimeError(f"{name} got a tensor that is not on the same device, {device}")
            if tensor.dtype != tensors[0].dtype:
                raise RuntimeError(f"{name} would read a {tensor.dtype} as a {tensors[0].dtype}")
            if tensor.numel() != in_first_list.numel():
                raise RuntimeError(f"{name} got tensors of different sizes")
            if not any(tensor.is_contiguous(memory_format=dense) for dense in _DENSE_FORMATS):
                raise RuntimeError(f"{name} got a tensor that is not contiguous")

    with torch._C.DisableTorchFunction():  # a kernel takes the address, past any subclass
        return [[t.data.as_strided([t.numel()], [1]) for t in tensors] for tensors in lists]


@contextlib.contextmanager
def launch(name: str, reads: TensorLists, writes: TensorLists) -> Iterator[None]:
    """To race detection, the ops in here are one kernel, which allocates nothing.

    It runs on the current stream of its tensors' device, which need not be the current device.
    """
    read = [tensor for tensors in reads for tensor in tensors]
    written = [tensor for tensors in writes for tensor in tensors]
    with (
        torch.cuda.device([*written, *read][0].device),
        torch.no_grad(),
        torch.autocast("cuda", enabled=False),
        races.as_one_kernel(name, read, written),
    ):
        yield


def store(target: Tensor, values: Tensor, unless: Tensor | None = None) -> None:
    """`unless` is a flag on the device, which leaves the target as it is if it is not zero."""
    if unless is not None:
        values = torch.where(unless.view(-1)[0] != 0, target, values.to(target.dtype))
    target.copy_(values)


def flag_unless_finite(noop_flag: Tensor, values: Tensor) -> None:
    """Kernels on several streams may share the flag, so `launch` is not told of this write."""
    is_finite = values.isfinite().all()
    # Most callers pass a dummy, and CUDA lets that be on any device until something overflows.
    if noop_flag.device == values.device:
        noop_flag.view(-1)[:1].masked_fill_(~is_finite, 1)
    elif not is_finite:
        raise RuntimeError("CUDA error: an illegal memory access, to a flag on another device")


@dataclass(frozen=True)
class AdamSettings:
    """What Adam and LAMB need to turn a gradient into the direction of a step."""

    beta1: float
    beta2: float
    eps: float
    step: int | Tensor
    decouples_decay: bool
    corrects_bias: bool
    weight_decay: float
    averages_gradients: bool = True

    def advance(
        self, gradient: Tensor, weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the direction and the two new moments in fp32, and changes nothing."""
        beta1, beta2 = c_float(self.beta1), c_float(self.beta2)
        gradient, decay = gradient.float(), c_float(self.weight_decay) * weight.float()
        if not self.decouples_decay:
            gradient = gradient + decay

        share = 1 - beta1 if self.averages_gradients else 1.0
        exp_avg = beta1 * exp_avg.float() + share * gradient
        exp_avg_sq = beta2 * exp_avg_sq.float() + (1 - beta2) * gradient * gradient
        mean, mean_square = exp_avg, exp_avg_sq
        if self.corrects_bias:
            mean = exp_avg / (1 - beta1**self.step)
            mean_square = exp_avg_sq / (1 - beta2**self.step)

        direction = mean / (mean_square.sqrt() + c_float(self.eps))
        if self.decouples_decay:
            direction = direction + decay
        return direction, exp_avg, exp_avg_sq


def adam_step(
    settings: AdamSettings,
    lr: Scalar,
    gradient: Tensor,
    weight: Tensor,
    moments: Sequence[Tensor],
    unless: Tensor | None = None,
) -> None:
    direction, *new_moments = settings.advance(gradient, weight, *moments)
    store(weight, weight.float() - lr * direction, unless)
    for moment, values in zip(moments, new_moments, strict=True):
        store(moment, values, unless)


def adam(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    div_scale: float = -1.0,
    *,
    dtypes: Dtypes,
) -> None:
    """The lists are gradients, weights and the two moments. Mode 0 is Adam, and 1 is AdamW.

    Only ColossalAI has `div_scale`, which divides the gradients if it is positive.
    """
    name = "multi_tensor_adam"
    lists = checked(name, noop_flag, lists, dtypes)
    lr, div_scale = c_float(lr), c_float(div_scale)
    settings = AdamSettings(
        beta1,
        beta2,
        eps,
        step=int(step),
        decouples_decay=mode != 0,
        corrects_bias=bias_correction == 1,
        weight_decay=weight_decay,
    )
    with launch(name, reads=lists[:1], writes=lists[1:]):
        for gradient, weight, *moments in zip(*lists, strict=True):
            if div_scale > 0:
                gradient = gradient.float() / div_scale
            adam_step(settings, lr, gradient, weight, moments)


def sgd(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    weight_decay: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    decay_after_momentum: bool,
    gradient_scale: float,
    *,
    dtypes: Dtypes,
) -> None:
    """The lists are gradients, weights, momentum buffers and, if given, copies of the weights."""
    name = "multi_tensor_sgd"
    lists = checked(name, noop_flag, lists, dtypes)
    if noop_flag.device != lists[0][0].device:
        raise RuntimeError(f"{name} expected its flag on the device of its tensors")
    weight_decay, momentum, dampening = map(c_float, (weight_decay, momentum, dampening))
    lr, gradient_scale = c_float(lr), c_float(gradient_scale)

    with launch(name, reads=[lists[0], [noop_flag]], writes=lists[1:]):
        for gradient, weight, buffer, *copies in zip(*lists, strict=True):
            direction = gradient.float() * gradient_scale
            if weight_decay and not decay_after_momentum:
                direction = direction + weight_decay * weight.float()
            if momentum:
                velocity = direction
                if not first_run:
                    velocity = momentum * buffer.float() + (1 - dampening) * direction
                store(buffer, velocity, unless=noop_flag)
                direction = direction + momentum * velocity if nesterov else velocity
            if weight_decay and decay_after_momentum:
                direction = direction + weight_decay * weight.float()
            # This kernel rounds the step to the weight's dtype, and then rounds the sum.
            store(weight, weight - (lr * direction).to(weight.dtype), unless=noop_flag)
            for copy in copies:
                store(copy, weight, unless=noop_flag)


def sum_of_squares(noop_flag: Tensor, tensor: Tensor) -> Tensor:
    total = tensor.float().square().sum()
    flag_unless_finite(noop_flag, total)
    return total


def lamb_step(
    settings: AdamSettings,
    lr: Scalar,
    tensors: Sequence[Tensor],
    gradient_factor: Tensor,
    adapts_without_decay: bool,
    noop_flag: Tensor,
    unless: Tensor | None = None,
) -> None:
    """The tensors are a gradient, a weight and its two moments.

    As in CUDA, the step's direction overwrites the gradient, and is rounded to its dtype.
    """
    gradient, weight, *moments = tensors
    weight_norm = sum_of_squares(noop_flag, weight).sqrt()
    results = settings.advance(gradient.float() * gradient_factor, weight, *moments)
    for target, values in zip([gradient, *moments], results, strict=True):
        store(target, values, unless)

    direction_norm = sum_of_squares(noop_flag, gradient).sqrt()
    if settings.weight_decay or adapts_without_decay:
        has_norms = (weight_norm != 0) & (direction_norm != 0)
        lr = lr * torch.where(has_norms, weight_norm / direction_norm, 1.0)
    store(weight, weight.float() - lr * gradient.float(), unless)


def clipping_factor(norm: Tensor, max_norm: Scalar) -> Tensor:
    norm = norm.view(-1)[0]
    return torch.where(norm > max_norm, max_norm / norm, 1.0)


def lamb(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = None,
    *,
    dtypes: Dtypes,
) -> None:
    """The lists and the mode are as for `adam`."""
    name = "multi_tensor_lamb"
    lists = checked(name, noop_flag, lists, dtypes)
    require_scalar(name, global_grad_norm, torch.float32, lists[0][0].device)
    lr, max_grad_norm = c_float(lr), c_float(max_grad_norm)
    settings = AdamSettings(
        beta1,
        beta2,
        eps,
        step=int(step),
        decouples_decay=mode != 0,
        corrects_bias=bias_correction == 1,
        weight_decay=weight_decay,
        averages_gradients=grad_averaging == 1,
    )
    with launch(name, reads=[[global_grad_norm]], writes=lists):
        factor = clipping_factor(global_grad_norm, max_grad_norm)
        for tensors in zip(*lists, strict=True):
            lamb_step(settings, lr, tensors, factor, bool(use_nvlamb), noop_flag)


def require_scalar(name: str, scalar: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """For a setting that the kernel reads through a pointer."""
    if scalar.dtype != dtype or scalar.device != device:
        found = f"{scalar.dtype} on {scalar.device}"
        raise RuntimeError(f"{name} expected a setting as {dtype} on {device}, and got {found}")


def l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    lists: TensorLists,
    per_tensor: bool | None = None,
    *,
    dtypes: Dtypes,
    factor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the norm of all of the one list, and each tensor's norm or else an empty tensor.

    `factor` is on the device. It multiplies the values as they are read.
    """
    name = "multi_tensor_l2norm"
    (tensors,) = checked(name, noop_flag, lists, dtypes)
    total = tensors[0].new_empty(1, dtype=torch.float32)
    norms = total.new_empty(len(tensors) if per_tensor else 0)
    settings = [] if factor is None else [factor]

    with launch(name, reads=[tensors, settings], writes=[[total, norms]]):
        if factor is not None:
            tensors = [tensor.float() * factor.view(-1)[0] for tensor in tensors]
        squares = torch.stack([sum_of_squares(noop_flag, tensor) for tensor in tensors])
        total.copy_(squares.sum().sqrt())
        if per_tensor:
            norms.copy_(squares.sqrt())
    return total, norms


def scale(
    chunk_size: int, noop_flag: Tensor, lists: TensorLists, factor: float, *, dtypes: Dtypes
) -> None:
    """The lists are inputs and outputs, which may be the same. Only the inputs set the flag."""
    name = "multi_tensor_scale"
    inputs, outputs = checked(name, noop_flag, lists, dtypes)
    factor = c_float(factor)
    with launch(name, reads=[inputs], writes=[outputs]):
        for source, target in zip(inputs, outputs, strict=True):
            flag_unless_finite(noop_flag, source)
            store(target, source.float() * factor)
