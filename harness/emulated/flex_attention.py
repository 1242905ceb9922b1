"""Compiled FlexAttention, from torch's unfused implementation of it.

Without torch.compile, a GPU runs that implementation too. The kernel that Inductor generates
differs from it in ways that a program can notice, and those are added here:

- It visits only the blocks that the `BlockMask` lists, and calls `mask_mod` only in those that are
  not listed as full. The unfused one ignores the lists, and asks `mask_mod` everywhere.
- It never makes the host wait, so it hides no race and can be captured in a CUDA graph.
- It refuses small heads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.emulated import stand_ins
from harness.emulated.refusals import cannot_run

SMALLEST_HEAD = 16


class _WithoutUploads(TorchFunctionMode):
    """The unfused code makes its constants with `torch.tensor`, whose copy to a GPU blocks."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.tensor and isinstance(args[0], int | float):
            return torch.full((), args[0], **kwargs)
        return func(*args, **(kwargs or {}))


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each row of blocks, whether each column is among its first `counts` indices."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    listed = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    spare_or_index = torch.where(is_used, indices.clamp(max=columns), columns)
    return listed.scatter_(-1, spare_or_index.long(), True)


def _with_blocks_in_the_mask(block_mask: Sequence[Any], key: Tensor) -> tuple[Any, ...]:
    """`block_mask` is `BlockMask.as_tuple()`."""
    counts, indices, full_counts, full_indices = block_mask[2:6]
    height, width, mask_mod = block_mask[-3:]
    columns = -(-key.shape[-2] // width)
    partial = _listed(counts, indices, columns)
    full = torch.zeros_like(partial)
    if full_counts is not None:
        full = _listed(full_counts, full_indices, columns)
    batches, heads = partial.shape[:2]

    def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor, *buffers: Any) -> Any:
        block = (batch % batches, head % heads, row // height, column // width)
        return full[block] | (partial[block] & mask_mod(batch, head, row, column, *buffers))

    return (*block_mask[:-1], is_visible)


def _forward(*arguments: Any) -> Any:
    from torch._higher_order_ops.flex_attention import sdpa_dense

    query, key, value, score_mod, block_mask, *others = arguments
    block_mask = _with_blocks_in_the_mask(block_mask, key)
    with _WithoutUploads():
        return sdpa_dense(query, key, value, score_mod, block_mask, *others)


def _backward(needs_gradient: Sequence[bool], *arguments: Any) -> Any:
    """`needs_gradient` is for the tensors that `score_mod` captures."""
    from torch._higher_order_ops.flex_attention import sdpa_dense_backward

    *first, block_mask, scale, options, score_buffers, mask_buffers = arguments
    block_mask = _with_blocks_in_the_mask(block_mask, key=first[1])
    # The unfused code goes by `requires_grad`, which a compiled graph's own results have lost.
    score_buffers = tuple(
        buffer.detach().requires_grad_() if is_needed else buffer
        for buffer, is_needed in zip(score_buffers, needs_gradient, strict=True)
    )
    arguments = (*first, block_mask, scale, options, score_buffers, mask_buffers)
    with _WithoutUploads(), torch.no_grad():
        return sdpa_dense_backward(*arguments)


def _check(node: Any) -> None:
    query, _, value = (argument.meta["val"] for argument in node.args[:3])
    if min(query.shape[-1], value.shape[-1]) < SMALLEST_HEAD:
        raise NotImplementedError(
            f"compiled FlexAttention needs an embedding dimension of at least {SMALLEST_HEAD}, "
            f"but the query's is {query.shape[-1]} and the value's is {value.shape[-1]}"
        )
    if node.args[6].get("BACKEND") == "FLASH":
        raise cannot_run("FlashAttention-4", "Leave BACKEND out of FlexAttention's kernel_options")


def replace(node: torch.fx.Node) -> None:
    """If this node of one of AOTAutograd's graphs is FlexAttention's."""
    if node.target is torch.ops.higher_order.flex_attention:
        _check(node)
        stand_ins.note("compiled FlexAttention, by torch's unfused one")
        node.target = _forward
    elif node.target is torch.ops.higher_order.flex_attention_backward:
        needed = [isinstance(gradient, Tensor) for gradient in node.meta["val"][3]]
        node.target, node.args = _backward, (needed, *node.args)
