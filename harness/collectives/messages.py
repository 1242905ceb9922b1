"""Sends objects between ranks. Their tensors travel as raw bytes, a bounded number at a time."""

import io
import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Message = TypeVar("Message")

# To each rank. Most messages fit the first round, and so cost one collective.
FIRST_ROUND_BYTES, LATER_ROUND_BYTES = 2**15, 2**24
_ALIGNMENT = 8
# A message's size, where its pickle starts, and the size of its sender's largest.
_HEADER = struct.Struct("3q")


class _Packed(NamedTuple):
    parts: list[Tensor]  # of bytes: its tensors, then its pickle
    size: int
    pickle_start: int

    def window(self, start: int, length: int) -> Iterator[Tensor]:
        for part in self.parts:
            if -length < start < part.numel():
                yield part[max(start, 0) : start + length]
            start -= part.numel()


class _Packer(pickle.Pickler):
    """Writes a tensor's own elements. torch would write its whole storage, and on its device."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.parts: list[Tensor] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        place = self.size, value.nbytes, value.dtype, tuple(value.shape)
        if value.numel():
            self.parts.append(
                value.detach().contiguous().as_strided([value.numel()], [1]).view(torch.uint8)
            )
        if padding := -value.nbytes % _ALIGNMENT:
            self.parts.append(torch.zeros(padding, dtype=torch.uint8))
        self.size += value.nbytes + padding
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, received: Tensor, pickle_start: int) -> None:
        super().__init__(io.BytesIO(received[pickle_start:].numpy().tobytes()))
        self._received = received

    def persistent_load(self, place: Any) -> Tensor:
        start, length, dtype, shape = place
        return self._received[start : start + length].view(dtype).view(shape)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _pack(message: Any) -> _Packed:
    packer = _Packer(stream := io.BytesIO())
    packer.dump(message)
    return _Packed(
        [*packer.parts, _as_tensor(stream.getvalue())], packer.size + stream.tell(), packer.size
    )


def _all_to_all(parts: list[Tensor], sent: list[int], expected: list[int]) -> Sequence[Tensor]:
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    outgoing = torch.cat([part.to(device) for part in parts or [torch.empty(0, dtype=torch.uint8)]])
    incoming = outgoing.new_empty(sum(expected))
    dist.all_to_all_single(incoming, outgoing, expected, sent)
    return incoming.cpu().split(expected)


def exchange(messages: Sequence[Message]) -> list[Message]:
    """Sends each rank its message, and returns each rank's to this one.

    Tensors arrive on the CPU, but for those of this rank's own message, which is not copied.
    """
    rank, ranks = dist.get_rank(), len(messages)
    if ranks == 1:
        return list(messages)
    others = [None if to == rank else message for to, message in enumerate(messages)]
    distinct = {id(message): message for message in others}
    packed_once = {key: _pack(message) for key, message in distinct.items()}
    packed = [packed_once[id(message)] for message in others]

    parts, largest = [], max(each.size for each in packed)
    for each in packed:
        header = _as_tensor(_HEADER.pack(each.size, each.pickle_start, largest))
        filling = torch.zeros(max(FIRST_ROUND_BYTES - each.size, 0), dtype=torch.uint8)
        parts += [header, *each.window(0, FIRST_ROUND_BYTES), filling]
    even = [_HEADER.size + FIRST_ROUND_BYTES] * ranks
    firsts = _all_to_all(parts, even, even)
    headers = (_HEADER.unpack(first[: _HEADER.size].numpy().tobytes()) for first in firsts)
    sizes, pickle_starts, largest_by_rank = zip(*headers, strict=True)
    received = [torch.empty(size, dtype=torch.uint8) for size in sizes]
    for whole, first in zip(received, firsts, strict=True):
        whole[:FIRST_ROUND_BYTES] = first[_HEADER.size : _HEADER.size + len(whole)]

    for start in range(FIRST_ROUND_BYTES, max(largest_by_rank), LATER_ROUND_BYTES):
        targets = [whole[start : start + LATER_ROUND_BYTES] for whole in received]
        sent = [min(max(each.size - start, 0), LATER_ROUND_BYTES) for each in packed]
        parts = [part for each in packed for part in each.window(start, LATER_ROUND_BYTES)]
        pieces = _all_to_all(parts, sent, [len(target) for target in targets])
        for target, piece in zip(targets, pieces, strict=True):
            target.copy_(piece)
    return [
        messages[rank] if sender == rank else _Unpacker(whole, pickle_starts[sender]).load()
        for sender, whole in enumerate(received)
    ]


def from_all_ranks(own: Message) -> list[Message]:
    return exchange([own] * dist.get_world_size())


def on_any_rank(condition: bool) -> bool:
    return any(from_all_ranks(condition))


def summed(own: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
    """Each name's numbers, added up over the ranks that have any. All get the same bits."""
    terms: dict[str, list[Sequence[float]]] = {}
    for message in from_all_ranks(own):
        for name, numbers in message.items():
            terms.setdefault(name, []).append(numbers)
    return {name: list(map(sum, zip(*rows, strict=True))) for name, rows in terms.items()}
