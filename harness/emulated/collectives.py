"""torch's `c10d` ops for CUDA tensors. Each takes its op's arguments, and returns its results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.emulated.communicator import Communicator

Tensors = Sequence[Tensor]


def _done(tensors: Tensors) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(list(tensors))
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()


def _require_share(whole: Tensor, share: Tensor, ranks: int) -> None:
    if whole.dtype != share.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != share.numel() * ranks:
        raise ValueError("one tensor's size must be equal to world_size times the other's")


def _rows(tensor: Tensor, counts: Sequence[int], ranks: int) -> Tensors:
    if not counts and len(tensor) % ranks:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    return torch.ops.emulated.on_host(tensor).split(list(counts) or [len(tensor) // ranks] * ranks)


def _only_at(root: int, tensor: Tensor, ranks: int) -> list[Tensor | None]:
    return [tensor if rank == root else None for rank in range(ranks)]


def allreduce_coalesced_(tensors: Tensors, group: Communicator, op: Any, *_: Any) -> Any:
    group.admit([], tensors)
    for tensor in tensors:
        group.reduce_into(tensor, [tensor], op, at=0)
    return _done(tensors)


def allreduce_(tensors: Tensors, group: Communicator, op: Any, *_: Any) -> Any:
    return tensors, allreduce_coalesced_(tensors, group, op)


def reduce_(tensors: Tensors, group: Communicator, op: Any, root: int, *_: Any) -> Any:
    group.admit([], tensors)
    group.reduce_into(tensors[0] if group.rank == root else None, tensors, op, at=0)
    return _done(tensors)


def reduce_scatter_(
    outputs: Tensors, inputs: Sequence[Tensors], group: Communicator, op: Any, *_: Any
) -> Any:
    (output,), (parts,) = outputs, inputs
    group.admit(parts, outputs)
    if len(parts) != group.size or parts[group.rank].numel() != output.numel():
        raise ValueError("the input must be one tensor for each rank, this one's like its output")
    group.reduce_into(output, parts, op, at=sum(part.numel() for part in parts[: group.rank]))
    return outputs, _done(outputs)


def reduce_scatter_tensor_coalesced_(
    outputs: Tensors, inputs: Tensors, group: Communicator, op: Any, *_: Any
) -> Any:
    group.admit([*outputs, *inputs])
    for output, whole in zip(outputs, inputs, strict=True):
        _require_share(whole, output, group.size)
        group.reduce_into(output, [whole], op, at=group.rank * output.numel())
    return _done(outputs)


def _reduce_scatter_base_(
    output: Tensor, whole: Tensor, group: Communicator, op: Any, *_: Any
) -> Any:
    return output, reduce_scatter_tensor_coalesced_([output], [whole], group, op)


def broadcast_(tensors: Tensors, group: Communicator, root: int, *_: Any) -> Any:
    group.admit([], tensors)
    group.broadcast(tensors[0], root)
    return tensors, _done(tensors)


def allgather_(outputs: Sequence[Tensors], inputs: Tensors, group: Communicator, *_: Any) -> Any:
    group.admit(outputs[0], inputs)
    group.exchange(outputs[0], [inputs[0]] * group.size)
    return outputs, _done(outputs[0])


def allgather_into_tensor_coalesced_(
    outputs: Tensors, inputs: Tensors, group: Communicator, *_: Any
) -> Any:
    group.admit([], [*outputs, *inputs])
    for whole, share in zip(outputs, inputs, strict=True):
        _require_share(whole, share, group.size)
        places = torch.ops.emulated.on_host(whole).view(group.size, share.numel()).unbind()
        group.exchange(places, [share] * group.size)
    return _done(outputs)


def _allgather_base_(whole: Tensor, share: Tensor, group: Communicator, *_: Any) -> Any:
    return whole, allgather_into_tensor_coalesced_([whole], [share], group)


def gather_(
    outputs: Sequence[Tensors], inputs: Tensors, group: Communicator, root: int, *_: Any
) -> Any:
    parts = outputs[0] if group.rank == root else []
    group.admit(parts, inputs)
    group.exchange(parts or [None] * group.size, _only_at(root, inputs[0], group.size))
    return _done(parts)


def scatter_(
    outputs: Tensors, inputs: Sequence[Tensors], group: Communicator, root: int, *_: Any
) -> Any:
    parts = inputs[0] if group.rank == root else []
    group.admit([*parts, *outputs])
    group.exchange(_only_at(root, outputs[0], group.size), parts or [None] * group.size)
    return outputs, _done(outputs)


def alltoall_(outputs: Tensors, inputs: Tensors, group: Communicator, *_: Any) -> Any:
    group.admit([], [*outputs, *inputs])
    group.exchange(outputs, inputs)
    return outputs, _done(outputs)


def alltoall_base_(
    output: Tensor, sent: Tensor, group: Communicator, rows: Any, rows_sent: Any, *_: Any
) -> Any:
    group.admit([], [output, sent])
    group.exchange(_rows(output, rows, group.size), _rows(sent, rows_sent, group.size))
    return _done([output])


def barrier(tensor: Tensor, group: Communicator, *_: Any) -> Any:
    group.barrier()
    return _done([])


def send(tensors: Tensors, group: Communicator, peer: int, *_: Any) -> Any:
    return group.send(tensors[0], peer).boxed()


def recv_(tensors: Tensors, group: Communicator, peer: int, *_: Any) -> Any:
    return group.receive(tensors[0], peer).boxed()


def _unsupported(*_: Any) -> Any:
    raise RuntimeError("ProcessGroupNCCL does not support this collective")


_SUPPORTED: tuple[Callable[..., Any], ...] = (
    *(allreduce_, allreduce_coalesced_, reduce_, broadcast_, gather_, scatter_, barrier),
    *(reduce_scatter_, reduce_scatter_tensor_coalesced_, _reduce_scatter_base_),
    *(allgather_, allgather_into_tensor_coalesced_, _allgather_base_),
    *(alltoall_, alltoall_base_, send, recv_),
)
KERNELS = {kernel.__name__: kernel for kernel in _SUPPORTED}
KERNELS |= dict.fromkeys(("allgather_coalesced_", "recv_any_source_"), _unsupported)
