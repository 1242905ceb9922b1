"""Carries NCCL's calls over gloo. All tensors here are on the host, and each function blocks."""

import contextlib
import json
import queue
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Reduction: Any = dist.ReduceOp.RedOpType
Parts = Sequence[Tensor | None]

_mail_to_self: defaultdict[int, queue.SimpleQueue[Tensor]] = defaultdict(queue.SimpleQueue)


def _buffer(size: int) -> Tensor:
    """It names the device, as DeepSpeed's `zero.Init` has `torch.empty` default to the GPU."""
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _flat(tensor: Tensor) -> Tensor:
    """Its elements in a row, in the same memory if they lie so already."""
    return tensor.contiguous().as_strided([tensor.numel()], [1])


def as_bytes(tensor: Tensor | None) -> Tensor:
    if tensor is None or not tensor.numel():
        return _buffer(0)
    return _flat(tensor).view(torch.uint8)


def fill(tensor: Tensor | None, data: Tensor) -> None:
    if tensor is not None and tensor.numel():
        tensor.copy_(data.view(tensor.dtype).view(tensor.shape))


class Reducing(NamedTuple):
    op: Any  # gloo's
    factor: float = 1.0  # before the sum, which therefore does not overflow
    divisor: int = 1  # after it, for integers


def reduce(gloo: Any, inputs: Parts, outputs: Parts, how: Reducing, at: int = 0) -> None:
    """Reduces the inputs, end to end. The output gets the elements from `at` on."""
    values = torch.cat([_flat(part) for part in inputs if part is not None])
    if how.factor != 1:
        values *= how.factor
    options = dist.AllreduceOptions()
    options.reduceOp = how.op
    as_numbers = values.view(torch.uint8) if values.dtype == torch.bool else values
    gloo.allreduce([as_numbers], options).wait()
    if how.divisor != 1:
        values.div_(how.divisor, rounding_mode="trunc")
    if (output := outputs[0]) is not None:
        fill(output, values[at : at + output.numel()])


def broadcast(gloo: Any, inputs: Parts, outputs: Parts, root: int) -> None:
    options = dist.BroadcastOptions()
    options.rootRank = root
    data = as_bytes(inputs[0] if gloo.rank() == root else outputs[0]).clone()
    gloo.broadcast([data], options).wait()
    fill(outputs[0], data)


def exchange(gloo: Any, inputs: Parts, outputs: Parts) -> None:
    """Each rank gets its element of `inputs`, and what it sends fills its one of `outputs`."""
    own = gloo.rank()
    sent = [as_bytes(None if peer == own else part) for peer, part in enumerate(inputs)]
    sizes = [0 if part is None or peer == own else part.nbytes for peer, part in enumerate(outputs)]
    received = _buffer(sum(sizes))
    options = dist.distributed_c10d.AllToAllOptions()
    gloo.alltoall_base(received, torch.cat(sent), sizes, [*map(len, sent)], options).wait()
    parts = list(received.split(sizes))
    parts[own] = as_bytes(inputs[own]).clone()
    for output, part in zip(outputs, parts, strict=True):
        fill(output, part)


def _packed(header: object, size: int) -> Tensor:
    text = json.dumps(header, ensure_ascii=False)
    return torch.frombuffer(bytearray(text.encode(errors="replace").ljust(size)), dtype=torch.uint8)


def _unpacked(data: Tensor) -> Any:
    return json.loads(data.numpy().tobytes())


def _header_bytes(gloo: Any) -> int:
    return 2048 + 48 * int(gloo.size())


def gather_headers(gloo: Any, own: object) -> list[Any]:
    """gloo aborts the process on a message of the wrong size, so these have a fixed one."""
    size, ranks = _header_bytes(gloo), gloo.size()
    if ranks == 1:
        return [own]
    received = _buffer(ranks * size)
    options = dist.distributed_c10d.AllToAllOptions()
    gloo.alltoall_base(received, _packed(own, size).repeat(ranks), [], [], options).wait()
    return [_unpacked(part) for part in received.split(size)]


def send(gloo: Any, data: Tensor, peer: int, label: str) -> Callable[[], object]:
    """Starts it, and returns what waits for it. `label` picks the receive that it meets."""
    if peer == gloo.rank():
        _mail_to_self[_tag(label)].put(data.clone())
        return lambda: None
    return gloo.send([data], peer, _tag(label)).wait


def receive(gloo: Any, size: int, peer: int, label: str) -> Tensor:
    if peer == gloo.rank():
        data = _mail_to_self[_tag(label)].get()
        del _mail_to_self[_tag(label)]
    else:
        data = _buffer(size)
        gloo.recv([data], peer, _tag(label)).wait()
    return data


def swap_headers(gloo: Any, own: object, peer: int, label: str, answer_label: str) -> Any:
    size = _header_bytes(gloo)
    wait = send(gloo, _packed(own, size), peer, label)
    theirs = _unpacked(receive(gloo, size, peer, answer_label))
    wait()
    return theirs


def _tag(label: str) -> int:
    return zlib.crc32(label.encode()) >> 1


def abort(gloo: Any) -> None:
    """gloo has no call for this, but closes a group's connections when a receive times out."""
    for peer in {*range(gloo.size())} - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([_buffer(1)], peer, _tag("never sent")).wait(timedelta(milliseconds=1))
