"""Hands every rank what each rank holds, in two collectives for any number of small tensors."""

import functools
import io
import pickle
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Held = TypeVar("Held")

# Larger tensors travel apart: a pickle that is gathered lies in memory five times over.
PICKLED_ELEMENTS = 2**18


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape).to(dtype)


def _sent_apart(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Only a name in the pickle, which `_Receiver` resolves."""
    raise NotImplementedError


def _receive(
    sender: int, group: Any, own: Iterator[Tensor], dtype: torch.dtype, shape: tuple[int, ...]
) -> Tensor:
    """Every rank reads the same pickles in the same order, so their broadcasts meet."""
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if sender == dist.get_rank():
        tensor.copy_(next(own).detach())
    dist.broadcast(tensor.view(-1).view(torch.uint8), sender, group)
    return tensor.cpu()


class _Receiver(pickle.Unpickler):
    def __init__(self, data: bytes, sender: int, group: Any, own: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        # No method: it would make a cycle through the memo, which the collector does not see.
        self._receive = functools.partial(_receive, sender, group, iter(own))

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._receive if found is _sent_apart else found


class _ValuePickler(pickle.Pickler):
    """Writes a tensor's own elements. torch would write its whole storage, and on its device."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.large: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if value.numel() > PICKLED_ELEMENTS:
            self.large.append(value)
            return _sent_apart, (value.dtype, tuple(value.shape))
        # A copy, because a storage that NumPy has seen can never be resized again.
        elements = value.detach().to("cpu", copy=True).contiguous().view(-1)
        data = bytearray(elements.view(torch.uint8).numpy().tobytes() if value.numel() else b"")
        return _tensor, (data, value.dtype, tuple(value.shape))


def from_all_ranks(held: Held, group: Any = None) -> list[Held]:
    """Each rank's `held`, by its rank in the group. Its tensors arrive as copies on the CPU."""
    stream = io.BytesIO()
    pickler = _ValuePickler(stream)
    pickler.dump(held)
    senders = dist.get_process_group_ranks(group or dist.group.WORLD)
    gathered = [b""] * len(senders)
    dist.all_gather_object(gathered, stream.getvalue(), group)
    return [
        _Receiver(data, sender, group, pickler.large).load()
        for data, sender in zip(gathered, senders, strict=True)
    ]
