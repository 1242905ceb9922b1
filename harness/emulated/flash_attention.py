"""FlashAttention 2's two functions for training, by torch's attention with an explicit mask.

Tensors have their heads after their tokens. Where a sequence has more keys than queries, its last
query lines up with its last key. A query that may see no key gets zeros.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.emulated.bindings import refusal
from harness.emulated.refusals import cannot_run

flash_attn_with_kvcache = refusal("flash_attn_with_kvcache")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """For a batch of sequences of one length."""
    _check(q, k, v, alibi_slopes=alibi_slopes, return_attn_probs=return_attn_probs or None)
    queries = torch.arange(-q.size(1), 0, device=q.device)
    keys = torch.arange(-k.size(1), 0, device=q.device)
    mask = _in_window(queries, keys, causal, window_size)
    return _attend(q, k, v, mask, dropout_p, softmax_scale, softcap)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """For sequences laid end to end. The bounds are read on the device, so the CPU never waits."""
    options = {"alibi_slopes": alibi_slopes, "block_table": block_table}
    _check(q, k, v, **options, return_attn_probs=return_attn_probs or None)
    for bounds, longest in ((cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k)):
        if bounds.dtype != torch.int32 or not bounds.is_cuda:
            raise RuntimeError("FlashAttention takes cu_seqlens as int32 on the GPU")
        # Given a tensor, the binding too makes the CPU wait. A GPU would leave rows unwritten.
        fits = bounds.diff().max() <= int(longest)
        torch._assert_async(fits, "FlashAttention's max_seqlen is less than a sequence's length")
    query_sequences, queries = _locate(q.size(0), cu_seqlens_q)
    key_sequences, keys = _locate(k.size(0), cu_seqlens_k)
    mask = query_sequences[:, None] == key_sequences
    mask &= _in_window(queries, keys, causal, window_size)
    return _attend(q[None], k[None], v[None], mask, dropout_p, softmax_scale, softcap)[0]


def _check(q: Tensor, k: Tensor, v: Tensor, **unserved: Any) -> None:
    if not (q.is_cuda and k.is_cuda and v.is_cuda):
        raise RuntimeError("FlashAttention takes only CUDA tensors")
    if not (q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)):
        raise RuntimeError("FlashAttention takes queries, keys and values all in fp16 or in bf16")
    if q.size(-1) > 256:
        raise RuntimeError("FlashAttention takes heads of at most 256 dimensions")
    for name, value in unserved.items():
        if value is not None:
            raise cannot_run(f"flash_attn({name})")


def _locate(count: int, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position counted from that sequence's end."""
    tokens = torch.arange(count, dtype=torch.int32, device=bounds.device)
    sequences = torch.bucketize(tokens, bounds, right=True)
    ends = bounds[sequences.clamp(max=len(bounds) - 1)]
    return sequences, tokens - ends


def _in_window(queries: Tensor, keys: Tensor, causal: bool, window: tuple[int, int]) -> Tensor:
    """A negative side of the window is unbounded."""
    left, right = window[0], 0 if causal else window[1]
    mask = torch.ones(len(queries), len(keys), dtype=torch.bool, device=queries.device)
    if left >= 0:
        mask &= keys >= queries[:, None] - left
    if right >= 0:
        mask &= keys <= queries[:, None] + right
    return mask


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    dropout: float,
    scale: float | None,
    softcap: float,
) -> Tensor:
    dtype, group = q.dtype, q.size(2) // k.size(2)
    scale = q.size(-1) ** -0.5 if scale is None else scale
    q = q.transpose(1, 2).float()
    k, v = (t.transpose(1, 2).float().repeat_interleave(group, dim=1) for t in (k, v))
    with torch.autocast("cuda", enabled=False):
        if softcap > 0:
            scores = softcap * torch.tanh(q @ k.mT * scale / softcap)
            weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
            output = F.dropout(weights, dropout) @ v
        else:
            output = F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    return output.transpose(1, 2).to(dtype).contiguous()
