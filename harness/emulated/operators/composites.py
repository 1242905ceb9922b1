"""Fused CUDA kernels that are put together from plain ops on the device, with their gradients."""

from collections.abc import Callable
from functools import partial, wraps
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from harness.emulated.operators.kernels import find_operator


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias.to(gates.dtype)


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, keep, candidate, show = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor]:
    of_input = _biased(inputs, input_bias).chunk(3, dim=1)
    of_state = _biased(hidden, hidden_bias).chunk(3, dim=1)
    reset, keep = (of_input[0] + of_state[0]).sigmoid(), (of_input[1] + of_state[1]).sigmoid()
    candidate = (of_input[2] + reset * of_state[2]).tanh()
    return candidate + keep * (state - candidate), keep


def _fused_adam(step: Callable[..., None], *lists: list[Tensor], **settings: Any) -> None:
    """Only CUDA's kernel takes bf16 moments of fp32 parameters. It rounds them on storing."""
    parameters, gradients, *moments, counts = lists
    dtypes = {moment.dtype for kind in moments for moment in kind}
    with torch._C._AutoDispatchBelowAutograd():
        if dtypes != {torch.bfloat16} or parameters[0].dtype != torch.float32:
            step(*lists, **settings)
            return
        widened = [[moment.float() for moment in kind] for kind in moments]
        step(parameters, gradients, *widened, counts, **settings)
        for stored, computed in zip(chain(*moments), chain(*widened), strict=True):
            stored.copy_(computed)


def _with_padding_kept(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In evaluation, `TransformerEncoder` drops the padding by means of a strided nested tensor.

    Those cannot run, so its layers get the padded batch. The padding then comes back as zeros.
    """

    def encode(
        self: Any,
        src: Tensor,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: Any = None,
    ) -> Tensor:
        try:
            return forward(self, src, mask, src_key_padding_mask, is_causal)
        except NotImplementedError as error:
            if "_nested_tensor_from_mask[" not in str(error):
                raise
        for layer in self.layers:
            src = layer(src, src_key_padding_mask=src_key_padding_mask)
        src = src.masked_fill(src_key_padding_mask.bool()[..., None], 0)
        return src if self.norm is None else self.norm(src)

    # TorchScript compiles the source of `forward`, and looks its names up in these globals.
    same = FunctionType(encode.__code__, forward.__globals__, closure=encode.__closure__)
    same.__defaults__ = encode.__defaults__
    return wraps(forward)(same)


KERNELS: dict[str, Any] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_use_cudnn_ctc_loss": lambda *_: False,
    "_use_cudnn_ctc_loss.Tensor": lambda *_: False,
    "_use_miopen_ctc_loss": lambda *_: False,
    "_use_miopen_ctc_loss.Tensor": lambda *_: False,
}
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    encoder: Any = torch.nn.TransformerEncoder
    encoder.forward = _with_padding_kept(encoder.forward)
    for name, kernel in KERNELS.items():
        if find_operator(name):
            _library.impl(name, kernel, "AutogradCUDA")
            _library.impl(name, kernel, "CUDA")
    # Autograd's key leaves CUDA's kernel in place for the wrapper to call.
    for adam in (torch.ops.aten._fused_adam_, torch.ops.aten._fused_adamw_):
        for overload in (adam.default, adam.tensor_lr):
            _library.impl(overload, partial(_fused_adam, overload), "AutogradCUDA")
