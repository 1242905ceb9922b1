"""Hands every rank what each rank holds, in two collectives however many tensors there are."""

import io
import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Held = TypeVar("Held")


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape).to(dtype)


class _ValuePickler(pickle.Pickler):
    """Writes a tensor's own elements. torch would write its whole storage, and on its device."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        # A copy, because a storage that NumPy has seen can never be resized again.
        elements = value.detach().to("cpu", copy=True).contiguous().view(-1)
        data = bytearray(elements.view(torch.uint8).numpy().tobytes() if value.numel() else b"")
        return _tensor, (data, value.dtype, tuple(value.shape))


def from_all_ranks(held: Held) -> list[Held]:
    """Each rank's `held`, by global rank. Its tensors arrive as copies on the CPU."""
    stream = io.BytesIO()
    _ValuePickler(stream).dump(held)
    gathered = [b""] * dist.get_world_size()
    dist.all_gather_object(gathered, stream.getvalue())
    return [pickle.loads(data) for data in gathered]
