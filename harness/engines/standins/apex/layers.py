"""The kernels that Megatron's layers take from Apex: attention's softmax, and weight gradients."""

from functools import partial

import torch
from torch import Tensor

from harness.engines.standins.multi_tensor import c_float, launch

_HALVES = (torch.float16, torch.bfloat16)
_MASKED_SCORE = -10000.0


def rows_per_block(query_length: int, key_length: int, batches: int, heads: int) -> int:
    """Megatron asks for this, and takes its plain path unless the rows fill whole blocks."""
    padded = 1 << (key_length - 1).bit_length()
    warps = 128 // min(padded, 32)
    return warps * (2 if padded <= 128 else 1)


def _check_scores(scores: Tensor, dims: int) -> None:
    if not scores.is_cuda or scores.dim() != dims or scores.dtype not in _HALVES:
        found = f"a {scores.dim()}D {scores.dtype} on {scores.device}"
        raise RuntimeError(f"Apex's softmax takes a {dims}D fp16 or bf16 CUDA tensor, not {found}")


def _check_blocks(rows: int, keys: int, most_keys: int) -> None:
    if keys > most_keys or rows % rows_per_block(rows, keys, 1, 1):
        raise RuntimeError(f"Apex's softmax has no kernel for {rows} rows of {keys} keys")


def _softmax(
    scores: Tensor, scale: float, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    # The launcher takes the scale in the scores' dtype.
    scale = torch.tensor(c_float(scale), dtype=scores.dtype, device="cpu").item()
    probabilities = scores.new_empty(scores.shape)
    masks = [] if mask is None else [mask]
    with launch("scaled_softmax", reads=[[scores], masks], writes=[[probabilities]]):
        scaled = scores.float() * scale
        if is_causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scaled = scaled.masked_fill(future, -torch.inf)
        if mask is not None:
            scaled = scaled.masked_fill(mask == 1, _MASKED_SCORE)
        probabilities.copy_(scaled.softmax(dim=-1))
        if mask is not None:  # a row that is masked all over attends to nothing
            probabilities.masked_fill_(scaled.amax(dim=-1, keepdim=True) == _MASKED_SCORE, 0)
    return probabilities


def unmasked_softmax(scores: Tensor, scale: float) -> Tensor:
    _check_scores(scores, dims=4)
    _check_blocks(scores.shape[2], scores.shape[3], most_keys=16384)
    return _softmax(scores, scale)


def causal_softmax(scores: Tensor, scale: float) -> Tensor:
    _check_scores(scores, dims=3)
    _check_blocks(scores.shape[0], scores.shape[1], most_keys=16384)
    if scores.shape[1] != scores.shape[2]:
        raise RuntimeError(f"Apex's causal softmax would misread a {list(scores.shape)} as square")
    return _softmax(scores, scale, is_causal=True)


def masked_softmax_of_any_size(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    _check_scores(scores, dims=4)
    shapes = [(batches, 1, *scores.shape[2:]) for batches in (1, scores.shape[0])]
    if mask.shape not in shapes or mask.element_size() != 1:
        raise RuntimeError(f"Apex's softmax takes a mask of bytes, shaped as one of {shapes}")
    return _softmax(scores, scale, mask)


def masked_softmax(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    _check_blocks(scores.shape[-2], scores.shape[-1], most_keys=4096)
    return masked_softmax_of_any_size(scores, mask, scale)


def softmax_backward(
    grad_output: Tensor, probabilities: Tensor, scale: float, *, dims: int, in_place: bool
) -> Tensor:
    _check_scores(grad_output, dims)
    _check_scores(probabilities, dims)
    scale = c_float(scale)
    grad_input = grad_output.contiguous() if in_place else grad_output.new_empty(grad_output.shape)
    with launch("scaled_softmax_backward", [[grad_output, probabilities]], [[grad_input]]):
        products = grad_output.float() * probabilities.float()
        outgoing = products - probabilities.float() * products.sum(dim=-1, keepdim=True)
        grad_input.data.copy_(scale * outgoing)
    return grad_input


def accumulate_weight_gradient(
    inputs: Tensor, grad_output: Tensor, total: Tensor, *, in_fp32: bool
) -> None:
    """Adds a linear layer's weight gradient to `total`, which is rounded only once."""
    name = "wgrad_gemm_accum"
    accepted = (torch.float32, *_HALVES) if in_fp32 else _HALVES
    expected = (inputs.dtype, torch.float32 if in_fp32 else inputs.dtype)
    if inputs.dtype not in accepted or (grad_output.dtype, total.dtype) != expected:
        dtypes = inputs.dtype, grad_output.dtype, total.dtype
        raise RuntimeError(f"{name} is not implemented for {dtypes}")
    for tensor in (inputs, grad_output, total):
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise RuntimeError(f"{name} would misread a tensor that is not contiguous on a GPU")

    with launch(name, reads=[[inputs, grad_output]], writes=[[total]]):
        product = grad_output.flatten(0, -2).float().T @ inputs.flatten(0, -2).float()
        total.data.copy_(total.float() + product.view(total.shape))


scaled_softmax_cuda = {
    "forward": unmasked_softmax,
    "backward": partial(softmax_backward, dims=4, in_place=True),
}
scaled_upper_triang_masked_softmax_cuda = {
    "forward": causal_softmax,
    "backward": partial(softmax_backward, dims=3, in_place=True),
}
scaled_masked_softmax_cuda = {
    "forward": masked_softmax,
    "backward": partial(softmax_backward, dims=4, in_place=False),
    "get_batch_per_block": rows_per_block,
}
generic_scaled_masked_softmax_cuda = {
    "forward": masked_softmax_of_any_size,
    "backward": partial(softmax_backward, dims=4, in_place=False),
}
fused_weight_gradient_mlp_cuda = {
    "wgrad_gemm_accum_fp32": partial(accumulate_weight_gradient, in_fp32=True),
    "wgrad_gemm_accum_fp16": partial(accumulate_weight_gradient, in_fp32=False),
}
# Apex's only calls these two of torch's.
apex_C = {
    "flatten": torch._utils._flatten_dense_tensors,
    "unflatten": torch._utils._unflatten_dense_tensors,
}
