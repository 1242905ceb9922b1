"""Serves `torch.cuda.comm`, by which `nn.DataParallel` uses several GPUs from one process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.emulated.bindings import bind, refusal

_NCCL_CALLS = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter")


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(torch.device("cuda", index), non_blocking=True) for index in devices]


def _broadcast_out(tensor: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    return [output.copy_(tensor, non_blocking=True) for output in outputs]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(index, non_blocking=True) for tensor in tensors] for index in devices]


def _on_stream(streams: Sequence[Any] | None, position: int) -> Any:
    if not streams or streams[position] is None:
        return contextlib.nullcontext()
    return torch.cuda.stream(streams[position])


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    chunk_sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[Any] | None,
) -> list[Tensor]:
    if chunk_sizes is None:
        chunks = list(tensor.chunk(len(devices), dim))
    else:
        chunks = list(tensor.split_with_sizes(chunk_sizes, dim))
    for position, chunk in enumerate(chunks):
        with _on_stream(streams, position):
            chunks[position] = chunk.to(devices[position], non_blocking=True)
    return chunks


def _scatter_out(
    tensor: Tensor, outputs: Sequence[Tensor], dim: int, streams: Sequence[Any] | None
) -> Sequence[Tensor]:
    chunks = tensor.split_with_sizes([output.size(dim) for output in outputs], dim)
    for position, chunk in enumerate(chunks):
        with _on_stream(streams, position):
            outputs[position].copy_(chunk, non_blocking=True)
    return outputs


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    """The destination -1 is the CPU, and None is the current device."""
    if destination is None:
        destination = torch.cuda.current_device()
    device = torch.device("cpu") if destination == -1 else torch.device("cuda", destination)
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    return _gather_out(tensors, tensors[0].new_empty(shape, device=device), dim)


def _gather_out(tensors: Sequence[Tensor], output: Tensor, dim: int) -> Tensor:
    start = 0
    for position, tensor in enumerate(tensors):
        part = output.narrow(dim, start, tensor.size(dim))
        if not tensor.is_cuda or tensor.shape != part.shape:
            raise RuntimeError(
                f"Expected a CUDA tensor of shape {list(part.shape)} at index {position}, "
                f"but got one of shape {list(tensor.shape)} on {tensor.device}"
            )
        part.copy_(tensor, non_blocking=output.is_cuda)
        start += tensor.size(dim)
    return output


def install() -> None:
    served = _broadcast, _broadcast_out, _broadcast_coalesced
    for function in (*served, _scatter, _scatter_out, _gather, _gather_out):
        bind({function.__name__: function})
    # NCCL within one process is not emulated. Told so, `torch.cuda.comm` adds by plain copies.
    vars(torch.cuda.nccl).update(is_available=lambda tensors: False)
    for name in (*_NCCL_CALLS, "unique_id", "init_rank"):
        bind({f"_nccl_{name}": refusal(f"torch.cuda.nccl.{name}")})
