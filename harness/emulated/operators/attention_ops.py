"""The flash, efficient and cuDNN attention operators: their layouts, masks and results.

Each has a pair that `scaled_dot_product_attention` calls, on (batch, heads, tokens, size). Flash
and efficient attention also have a lower pair, with the tokens before the heads. That one takes
sequences packed end to end too, with the offsets at which they start.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from harness.emulated.operators.attention import SIXTEEN_BITS, Attention
from harness.emulated.operators.kernels import serves
from harness.emulated.refusals import cannot_run

_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 1, 2  # efficient attention's causal masks


def _check(name: str, inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> None:
    query = inputs[0]
    if query.dtype not in dtypes or any(tensor.dtype != query.dtype for tensor in inputs):
        got = ", ".join(str(tensor.dtype) for tensor in inputs)
        raise RuntimeError(f"{name} needs one dtype of {list(dtypes)}, but got {got}")
    if any(tensor.stride(-1) != 1 for tensor in inputs):
        raise RuntimeError(f"{name} needs inputs whose last dimension is contiguous")
    if any(tensor.size(-1) * tensor.element_size() % 16 for tensor in inputs):
        raise RuntimeError(f"{name} needs heads whose size is a multiple of 16 bytes")


def _check_longest(name: str, offsets: Tensor | None, stated: int | None) -> None:
    """A GPU launches only that many rows, and leaves the others' results unwritten."""
    if offsets is not None and stated is not None and (offsets.diff() > stated).any():
        raise RuntimeError(f"{name} is {stated}, but a sequence has {offsets.diff().max()} tokens")


def _new_seed(dropout_p: float) -> int:
    return int(torch.randint(2**62, ())) if dropout_p else 0


def _sequences(tensor: Tensor, offsets: Tensor | None) -> list[Tensor]:
    """Views of it as (batch, heads, tokens, size): the whole batch, or each packed sequence."""
    if offsets is None:
        return [tensor.transpose(1, 2)]
    tokens = tensor.view(1, *tensor.shape[-3:]).transpose(1, 2)
    return [tokens[:, :, start:end] for start, end in pairwise(offsets.tolist())]


def _forward(
    attention: Attention,
    inputs: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor | None, Tensor | None],
    out: Tensor,
) -> list[Tensor]:
    """Fills `out`, and returns the log-sum-exp of each sequence."""
    queries, outs = _sequences(inputs[0], offsets[0]), _sequences(out, offsets[0])
    keys, values = _sequences(inputs[1], offsets[1]), _sequences(inputs[2], offsets[1])
    log_sum_exps = []
    for index, sequence in enumerate(zip(queries, keys, values, strict=True)):
        result, log_sum_exp = replace(attention, seed=attention.seed + index).forward(*sequence)
        outs[index].copy_(result)
        log_sum_exps.append(log_sum_exp)
    return log_sum_exps


def _backward(
    attention: Attention,
    grad_out: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor | None, Tensor | None],
    out: Tensor,
    log_sum_exps: Sequence[Tensor],
    grads: Sequence[Tensor],
    bias_needs_grad: bool = False,
) -> Tensor | None:
    """Fills the `grads` of the inputs, and returns that of the scores."""
    cuts = (offsets[0], offsets[1], offsets[1])
    sequences = zip(*map(_sequences, inputs, cuts), strict=True)
    targets = zip(*map(_sequences, grads, cuts), strict=True)
    grad_outs, outs = _sequences(grad_out, offsets[0]), _sequences(out, offsets[0])
    grad_scores = None
    for index, (sequence, target) in enumerate(zip(sequences, targets, strict=True)):
        log_sum_exp = log_sum_exps[index][..., : sequence[0].size(2)]
        *results, grad_scores = replace(attention, seed=attention.seed + index).backward(
            grad_outs[index], sequence, outs[index], log_sum_exp, bias_needs_grad
        )
        torch._foreach_copy_(list(target), results)
    return grad_scores


def _swapped(*tensors: Tensor) -> Any:
    """Between heads before tokens, and tokens before heads."""
    return tuple(tensor.transpose(1, 2) for tensor in tensors)


def _flash(
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    seed: int,
) -> Attention:
    """A window's side of -1 has no limit."""
    before = None if left is None or left < 0 else left
    after = None if right is None or right < 0 else right
    return Attention(
        scale=scale,
        keys_before=before,
        keys_after=0 if is_causal else after,
        ends_are_aligned=True,
        dropout=dropout_p,
        seed=seed,
    )


@serves("_flash_attention_forward", ignoring=("max_k", "num_splits"))
def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    cum_seq_q: Tensor | None = None,
    cum_seq_k: Tensor | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    max_q: int | None = None,
) -> tuple[Tensor, ...]:
    _check("FlashAttention", (query, key, value), SIXTEEN_BITS)
    _check_longest("max_q", cum_seq_q, max_q)
    seed = _new_seed(dropout_p)
    attention = _flash(dropout_p, is_causal, scale, window_size_left, window_size_right, seed)
    out = torch.zeros_like(query)
    log_sum_exps = _forward(attention, (query, key, value), (cum_seq_q, cum_seq_k), out)
    for sums, keys in zip(log_sum_exps, _sequences(key, cum_seq_k), strict=True):
        sums.masked_fill_(attention.sees_no_key(sums.size(2), keys.size(2)), math.inf)
    if cum_seq_q is None:
        log_sum_exp = log_sum_exps[0].contiguous()
    else:
        log_sum_exp = torch.zeros(query.size(1), query.size(0), dtype=torch.float32)
        torch._foreach_copy_(_flash_sums(log_sum_exp, cum_seq_q), log_sum_exps)
    rng_state = torch.tensor([seed, 0], dtype=torch.uint64)
    return out, log_sum_exp, rng_state, torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def _flash_sums(log_sum_exp: Tensor, offsets: Tensor | None) -> list[Tensor]:
    """For packed sequences it is (heads, tokens)."""
    if offsets is None:
        return [log_sum_exp]
    return [log_sum_exp[None, :, start:end] for start, end in pairwise(offsets.tolist())]


@serves("_flash_attention_backward", ignoring=("max_q", "unused"))
def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    scale: float | None,
    cum_seq_q: Tensor | None = None,
    cum_seq_k: Tensor | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    max_k: int | None = None,
) -> tuple[Tensor, ...]:
    _check_longest("max_k", cum_seq_k, max_k)
    seed = rng_state.tolist()[0] if dropout_p else 0
    attention = _flash(dropout_p, is_causal, scale, window_size_left, window_size_right, seed)
    inputs = (query, key, value)
    grads = tuple(map(torch.zeros_like, inputs))
    sums = _flash_sums(logsumexp, cum_seq_q)
    _backward(attention, grad_out, inputs, (cum_seq_q, cum_seq_k), out, sums, grads)
    return grads


@serves("_scaled_dot_product_flash_attention")
def _flash_of_sdpa(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, scale: Any
) -> tuple[Any, ...]:
    inputs = _swapped(query, key, value)
    out, log_sum_exp, *rest = _flash_forward(*inputs, dropout_p, is_causal, scale)  # type: ignore[call-arg]
    return out.transpose(1, 2), log_sum_exp, None, None, query.size(2), key.size(2), *rest


@serves(
    "_scaled_dot_product_flash_attention_backward", ignoring=("max_q", "max_k", "philox_offset")
)
def _flash_backward_of_sdpa(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    philox_seed: Tensor,
    scale: float | None,
) -> tuple[Tensor, ...]:
    grad_out, query, key, value, out = _swapped(grad_out, query, key, value, out)
    grads = _flash_backward(
        grad_out, query, key, value, out, logsumexp, dropout_p, is_causal, philox_seed, scale
    )
    return _swapped(*grads)


def _efficient(
    bias: Tensor | None,
    dropout_p: float,
    mask_type: int,
    scale: float | None,
    window_size: int | None,
    seed: int,
) -> Attention:
    """The window counts the query's own key."""
    return Attention(
        scale=scale,
        bias=bias,
        keys_before=window_size - 1 if window_size else None,
        keys_after=0 if mask_type else None,
        ends_are_aligned=mask_type == _FROM_BOTTOM_RIGHT,
        dropout=dropout_p,
        seed=seed,
    )


@serves("_efficient_attention_forward")
def _efficient_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    custom_mask_type: int,
    compute_log_sumexp: bool,
    scale: float | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    window_size: int | None = None,
) -> tuple[Any, ...]:
    inputs = (query, key, value)
    _check("Efficient attention", inputs, (*SIXTEEN_BITS, torch.float32))
    _check_longest("max_seqlen_q", cu_seqlens_q, max_seqlen_q)
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    if bias is not None and cu_seqlens_q is not None:
        raise cannot_run("aten::_efficient_attention_forward[bias,cu_seqlens_q]")
    seed = _new_seed(dropout_p)
    attention = _efficient(bias, dropout_p, custom_mask_type, scale, window_size, seed)
    out = query.new_zeros(*query.shape[:3], value.size(3))
    sums = _forward(attention, inputs, (cu_seqlens_q, cu_seqlens_k), out)
    longest = query.size(1) if cu_seqlens_q is None else max_seqlen_q
    assert longest is not None, "cu_seqlens_q needs max_seqlen_q"
    # The kernel pads the log-sum-exp to its blocks of 32 queries.
    width = math.ceil(longest / 32) * 32 if compute_log_sumexp else 0
    pad = torch.nn.functional.pad
    log_sum_exp = torch.cat([pad(part, (0, width - part.size(2)), value=math.inf) for part in sums])
    seed_and_offset = torch.tensor(seed), torch.tensor(0)
    return out, log_sum_exp, *seed_and_offset, longest, max_seqlen_k or key.size(1)


@serves(
    "_efficient_attention_backward",
    ignoring=("max_seqlen_q", "max_seqlen_k", "philox_offset", "num_splits_key"),
)
def _efficient_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    philox_seed: Tensor,
    custom_mask_type: int,
    bias_requires_grad: bool,
    scale: float | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    seed = int(philox_seed) if dropout_p else 0
    attention = _efficient(bias, dropout_p, custom_mask_type, scale, window_size, seed)
    inputs, offsets = (query, key, value), (cu_seqlens_q, cu_seqlens_k)
    grads = [tensor.new_zeros(tensor.shape) for tensor in inputs]
    sums = [logsumexp] if cu_seqlens_q is None else logsumexp.split(1)
    bias_needs_grad = bias is not None and bias_requires_grad
    grad_scores = _backward(attention, grad_out, inputs, offsets, out, sums, grads, bias_needs_grad)
    if bias is None or grad_scores is None or not bias_needs_grad:
        return *grads, None
    return *grads, grad_scores.sum_to_size(bias.shape).to(bias.dtype)


@serves("_scaled_dot_product_efficient_attention")
def _efficient_of_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    query, key, value = _swapped(query, key, value)
    mask_type = _FROM_TOP_LEFT if is_causal else 0
    out, log_sum_exp, seed, offset, _, _ = _efficient_forward(
        query, key, value, attn_bias, dropout_p, mask_type, compute_log_sumexp, scale
    )
    return out.transpose(1, 2), log_sum_exp, seed, offset


@serves("_scaled_dot_product_efficient_attention_backward", ignoring=("philox_offset",))
def _efficient_backward_of_sdpa(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor,
    dropout_p: float,
    grad_input_mask: Sequence[bool],
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return None, None, None, None
    grad_out, query, key, value, out = _swapped(grad_out, query, key, value, out)
    *grads, grad_bias = _efficient_backward(
        grad_out,
        query,
        key,
        value,
        attn_bias,
        out,
        logsumexp,
        dropout_p,
        philox_seed,
        custom_mask_type=_FROM_TOP_LEFT if is_causal else 0,
        bias_requires_grad=grad_input_mask[3],
        scale=scale,
    )
    return *_swapped(*grads), grad_bias  # type: ignore[arg-type]


def _cudnn(
    bias: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None, seed: int
) -> Attention:
    """A bias of three dimensions has none for the heads."""
    if bias is not None and bias.dim() == 3:
        bias = bias[:, None]
    after = 0 if is_causal else None
    return Attention(scale=scale, bias=bias, keys_after=after, dropout=dropout_p, seed=seed)


@serves(
    "_scaled_dot_product_cudnn_attention",
    "_cudnn_attention_forward",
    ignoring=("max_q", "max_k", "compute_log_sumexp"),
)
def _cudnn_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Any, ...]:
    _check("cuDNN attention", (query, key, value), SIXTEEN_BITS)
    seed = _new_seed(dropout_p)
    attention = _cudnn(attn_bias, dropout_p, is_causal, scale, seed)
    result, log_sum_exp = attention.forward(query, key, value)
    # Its dimensions lie in memory in the order of the query's.
    order = sorted(range(4), key=query.stride, reverse=True)
    out = torch.empty_permuted(result.shape, order, dtype=query.dtype).copy_(result)
    lengths = query.size(2), key.size(2)
    seed_and_offset = torch.tensor(seed), torch.tensor(0)
    return out, log_sum_exp[..., None].contiguous(), None, None, *lengths, *seed_and_offset, None


@serves(
    "_scaled_dot_product_cudnn_attention_backward",
    "_cudnn_attention_backward",
    ignoring=("max_q", "max_k", "philox_offset"),
)
def _cudnn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor,
    attn_bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    attention = _cudnn(attn_bias, dropout_p, is_causal, scale, int(philox_seed) if dropout_p else 0)
    inputs = (query, key, value)
    grads = attention.backward(grad_out, inputs, out, logsumexp.reshape(query.shape[:3]))
    return tuple(torch.empty_like(inputs[index]).copy_(grads[index]) for index in range(3))  # type: ignore[arg-type]
