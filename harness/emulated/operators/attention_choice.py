"""Which kernel `scaled_dot_product_attention` takes, by torch's rules for an A100.

The choice matters beyond speed: DTensor and context parallelism know only the fused operators, and
selective recomputation saves results by the operator's name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _SDPBackend as Backend

from harness.emulated.operators.attention import SIXTEEN_BITS
from harness.emulated.operators.kernels import serves


class _Call(NamedTuple):
    """With the names of torch's `SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    is_causal: bool
    enable_gqa: bool


def _suits_any_kernel(call: _Call, takes_gqa: bool) -> bool:
    query, key, value = inputs = call.query, call.key, call.value
    if any(tensor.dim() != 4 or tensor.dtype != query.dtype for tensor in inputs):
        return False
    if query.size(3) != key.size(3) or any(tensor.stride(3) != 1 for tensor in inputs):
        return False
    if query.is_nested:  # whose batches torch checks itself
        return True
    if query.size(2) == 0 or key.size(2) == 0 or key.size(1) != value.size(1):
        return False
    if not query.size(0) == key.size(0) == value.size(0):
        return False
    if call.enable_gqa and takes_gqa:
        return query.size(1) % key.size(1) == 0
    return query.size(1) == key.size(1)


def _has_aligned_heads_and_mask(call: _Call) -> bool:
    """These kernels load 16 bytes at a time."""
    sizes = (tensor.size(3) * tensor.element_size() for tensor in (call.query, call.value))
    if any(size % 16 for size in sizes):
        return False
    return call.attn_mask is None or call.attn_mask.stride(-1) == 1


def _can_use_flash(call: _Call) -> bool:
    if not torch._C._get_flash_sdp_enabled() or not _suits_any_kernel(call, takes_gqa=True):
        return False
    query, key = call.query, call.key
    if call.is_causal and not query.is_nested and query.size(2) != key.size(2):
        return False  # its causal mask starts from the other corner
    has_one_head_size = query.size(3) == call.value.size(3) <= 256
    return bool(has_one_head_size and query.dtype in SIXTEEN_BITS and call.attn_mask is None)


def _can_use_efficient(call: _Call) -> bool:
    if not torch._C._get_mem_efficient_sdp_enabled() or not _suits_any_kernel(
        call, takes_gqa=False
    ):
        return False
    return call.query.dtype in (*SIXTEEN_BITS, torch.float32) and _has_aligned_heads_and_mask(call)


def _can_use_cudnn(call: _Call) -> bool:
    if not torch._C._get_cudnn_sdp_enabled() or not _suits_any_kernel(call, takes_gqa=True):
        return False
    if call.query.is_nested or (call.attn_mask is not None and call.attn_mask.requires_grad):
        return False
    has_small_heads = call.query.size(3) <= 128 and call.value.size(3) <= 128
    is_suited = call.query.dtype in SIXTEEN_BITS and call.key.size(2) > 1 and has_small_heads
    return bool(is_suited and _has_aligned_heads_and_mask(call))


_CAN_USE: dict[int, Callable[[_Call], bool]] = {
    Backend.FLASH_ATTENTION.value: _can_use_flash,
    Backend.EFFICIENT_ATTENTION.value: _can_use_efficient,
    Backend.CUDNN_ATTENTION.value: _can_use_cudnn,
    Backend.MATH.value: lambda call: torch._C._get_math_sdp_enabled(),
}


@serves("_fused_sdp_choice", ignoring=("dropout_p", "scale"))
def _choose(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, enable_gqa: bool
) -> int:
    call = _Call(query, key, value, attn_mask, is_causal, enable_gqa)
    for backend in torch._C._get_sdp_priority_order():
        if backend in _CAN_USE and _CAN_USE[backend](call):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def _only_on_the_device(can_use: Callable[[_Call], bool]) -> Callable[..., bool]:
    return lambda params, debug=False: params.query.is_cuda and can_use(params)


def install() -> None:
    vars(torch._C).update(
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=_only_on_the_device(_can_use_flash),
        _can_use_mem_efficient_attention=_only_on_the_device(_can_use_efficient),
        _can_use_cudnn_attention=_only_on_the_device(_can_use_cudnn),
    )
