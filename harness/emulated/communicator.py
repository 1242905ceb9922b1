"""A process group's collectives on emulated GPUs, carried by gloo. Each is done when it returns."""

import os
import socket
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.emulated.transfers import Transfer

Reduction: Any = dist.ReduceOp.RedOpType
_CUDA = torch.device("cuda")
_connected: weakref.WeakKeyDictionary[Any, set[torch.device]] = weakref.WeakKeyDictionary()


def _as_bytes(tensors: Sequence[Tensor | None]) -> tuple[Tensor, list[int]]:
    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
    parts = [nothing if t is None or not t.numel() else _flat(t).view(torch.uint8) for t in tensors]
    return torch.cat(parts), [len(part) for part in parts]


def _flat(tensor: Tensor) -> Tensor:
    """Its elements in a row, in the same memory if they lie so already."""
    return torch.ops.emulated.on_host(tensor).contiguous().as_strided([tensor.numel()], [1])


def _fill(tensor: Tensor, elements: Tensor) -> None:
    """Through the host, since no collective counts as a write for autograd."""
    if tensor.numel():
        torch.ops.emulated.on_host(tensor).copy_(elements.view(tensor.shape))


def _identity(device: torch.device) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[device.index].strip() if visible else str(device.index)
    return zlib.crc32(f"{os.environ.get('NCCL_HOSTID', socket.gethostname())} {card}".encode())


class Communicator:
    def __init__(self, boxed_group: Any) -> None:
        self._group = dist.ProcessGroup.unbox(boxed_group)
        self._gloo: Any = self._group._get_backend(_CUDA)
        self.is_nccl = self._group.name() == "nccl"  # gloo takes CUDA tensors too
        self.rank, self.size = self._group.rank(), self._group.size()

    def admit(self, tensors: Sequence[Tensor], packed: Sequence[Tensor] = ()) -> None:
        """Refuses what NCCL does. It copies the `tensors` as needed, but not the `packed` ones."""
        devices = {tensor.device for tensor in (*tensors, *packed)}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"Tensors must be CUDA and dense, and on one device, not on {names}")
        if not self.is_nccl:
            return
        layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        if not all(any(t.is_contiguous(memory_format=way) for way in layouts) for t in packed):
            raise ValueError("Tensors must be contiguous")
        for device in devices - _connected.setdefault(self._group, set()):
            self._require_own(device)
            _connected[self._group].add(device)

    def _require_own(self, device: torch.device) -> None:
        cards = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        cards[self.rank] = _identity(device)
        self._gloo.allreduce([cards]).wait()
        known = cards.tolist()
        for rank, card in enumerate(known):
            if (first := known.index(card)) != rank:
                raise dist.DistBackendError(
                    f"Duplicate GPU detected: rank {first} and rank {rank} are on one CUDA device"
                )

    def reduced(self, tensors: Sequence[Tensor], op: Any) -> Tensor:
        """These tensors end to end, reduced over the ranks, on the host."""
        values = torch.cat([*map(_flat, tensors)])
        kind = Reduction(torch.ops.emulated.reduction(op))
        if self.is_nccl and kind in (Reduction.BAND, Reduction.BOR, Reduction.BXOR):
            raise ValueError(f"Cannot use ReduceOp.{kind.name} with NCCL")
        floats, averages = values.is_floating_point(), kind == Reduction.AVG
        if kind == Reduction.PREMUL_SUM:
            values *= torch.ops.emulated.premultiplier(op)
        elif averages and floats:  # before the sum, which therefore does not overflow
            values *= 1 / self.size
        options = dist.AllreduceOptions()
        options.reduceOp = Reduction.SUM if averages or kind == Reduction.PREMUL_SUM else kind
        if values.dtype == torch.bool and kind == Reduction.SUM:
            options.reduceOp = Reduction.MAX
        as_numbers = values.view(torch.uint8) if values.dtype == torch.bool else values
        self._gloo.allreduce([as_numbers], options).wait()
        return values.div_(self.size, rounding_mode="trunc") if averages and not floats else values

    def reduce_into(
        self, output: Tensor | None, inputs: Sequence[Tensor], op: Any, at: int
    ) -> None:
        """`output` gets the reduced elements from `at` on."""
        values = self.reduced(inputs, op)
        if output is not None:
            _fill(output, values[at : at + output.numel()])

    def broadcast(self, tensor: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        data, _ = _as_bytes([tensor])
        self._gloo.broadcast([data], options).wait()
        _fill(tensor, data.view(tensor.dtype) if len(data) else data)

    def exchange(self, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> None:
        """Each rank gets its element of `inputs`, and what it sends fills its one of `outputs`."""
        sent, sent_sizes = _as_bytes(inputs)
        sizes = [0 if output is None else output.nbytes for output in outputs]
        received = sent.new_empty(sum(sizes))
        options = dist.distributed_c10d.AllToAllOptions()
        self._gloo.alltoall_base(received, sent, sizes, sent_sizes, options).wait()
        for output, part in zip(outputs, received.split(sizes), strict=True):
            if output is not None and len(part):
                _fill(output, part.view(output.dtype))

    def barrier(self) -> None:
        self._gloo.barrier().wait()

    def send(self, tensor: Tensor, peer: int) -> Transfer:
        self._require_transfers()
        return Transfer(self._gloo.send([_as_bytes([tensor])[0]], peer, 0).wait)

    def receive(self, tensor: Tensor, peer: int) -> Transfer:
        self._require_transfers()
        arriving = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        work = self._gloo.recv([arriving], peer, 0)  # NCCL has no tags
        return Transfer(work.wait, lambda: _fill(tensor, arriving))

    def _require_transfers(self) -> None:
        if not self.is_nccl:
            raise RuntimeError("gloo does not send or receive CUDA tensors")
