"""torch's `c10d` ops for CUDA tensors, as the operations that ProcessGroupNCCL makes of them.

Each takes the group, and then its op's other arguments.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.emulated import nccl_checks as checks
from harness.emulated import nccl_releases, transport
from harness.emulated.communicator import Group, Request
from harness.emulated.nccl_checks import contiguous, dense, only, raw
from harness.emulated.operations import Operation, amount
from harness.emulated.transport import Parts

Tensors = Sequence[Tensor]


def _request(operations: list[Operation], results: Tensors, others: Tensors = ()) -> Request:
    kept = [*results, *others]
    return Request(operations, checks.device_of(kept), results, kept)


def _only_at(group: Group, root: int, tensor: Tensor) -> Parts:
    return [tensor if rank == root else None for rank in range(group.size)]


def _reduction(
    group: Group,
    name: str,
    terms: str,
    op: Any,
    inputs: Tensors,
    output: Tensor | None,
    at: int = 0,
) -> Operation:
    kind, how = checks.reduction(group, op, inputs[0].dtype)
    if group.size == 1 and kind == "PREMUL_SUM" and output is not None:
        output = output[: nccl_releases.scaled_by_one_rank(len(output), output.itemsize)]
    carry = partial(transport.reduce, how=how, at=at)
    return Operation(name, f"{terms}, {kind}", inputs, [output], carry)


def _all_reduce(group: Group, memory: Tensor, op: Any) -> Operation:
    return _reduction(group, "all_reduce", amount(memory), op, [memory], memory)


def allreduce_(group: Group, tensors: Tensors, op: Any, *_: Any) -> Request:
    return _request([_all_reduce(group, contiguous(group, only(tensors)), op)], tensors)


def allreduce_coalesced_(group: Group, tensors: Tensors, op: Any, *_: Any) -> Request:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError("Tensors must have identical type")
    return _request([_all_reduce(group, dense(group, tensor), op) for tensor in tensors], tensors)


def reduce_(group: Group, tensors: Tensors, op: Any, root: int, *_: Any) -> Request:
    checks.require_rank(group, root)
    memory = contiguous(group, only(tensors))
    terms = f"{amount(memory)} to rank {group.ranks[root]}"
    output = memory if group.rank == root else None
    return _request([_reduction(group, "reduce", terms, op, [memory], output)], tensors)


def _amounts(parts: Tensors) -> str:
    """For each rank."""
    if len({part.numel() for part in parts}) == 1:
        return f"{amount(parts[0])} a rank"
    return f"{[part.numel() for part in parts[:-1]]} and {amount(parts[-1])}"


def _are_even(parts: Tensors) -> bool:
    """Then torch copies them through one flat tensor, and so heeds their strides."""
    return all(part.shape == parts[0].shape for part in parts)


def reduce_scatter_(
    group: Group, outputs: Tensors, inputs: Sequence[Tensors], op: Any, *_: Any
) -> Request:
    output, given = contiguous(group, only(outputs)), only(inputs)
    checks.require_one_each(group, given)
    parts = given if _are_even(given) else [raw(group, part) for part in given]
    if parts[group.rank].numel() != output.numel():
        raise ValueError("this rank's input and the output must have the same number of elements")
    at = sum(part.numel() for part in parts[: group.rank])
    operation = _reduction(group, "reduce_scatter", _amounts(parts), op, parts, output, at)
    return _request([operation], outputs, given)


def reduce_scatter_tensor_coalesced_(
    group: Group, outputs: Tensors, inputs: Tensors, op: Any, *_: Any
) -> Request:
    operations = []
    for output, whole in zip(outputs, inputs, strict=True):
        checks.require_share(group, whole, output)
        share, parts = raw(group, output), [raw(group, whole)]
        terms, at = _amounts([share]), group.rank * share.numel()
        operations.append(_reduction(group, "reduce_scatter", terms, op, parts, share, at))
    return _request(operations, outputs, inputs)


def _reduce_scatter_base_(group: Group, output: Tensor, whole: Tensor, op: Any, *_: Any) -> Request:
    return reduce_scatter_tensor_coalesced_(group, [output], [whole], op)


def broadcast_(group: Group, tensors: Tensors, root: int, *_: Any) -> Request:
    checks.require_rank(group, root)
    memory = contiguous(group, only(tensors))
    source, target = (memory, None) if group.rank == root else (None, memory)
    terms = f"{amount(memory)} from rank {group.ranks[root]}"
    carry = partial(transport.broadcast, root=root)
    return _request([Operation("broadcast", terms, [source], [target], carry)], tensors)


def _all_gather(group: Group, places: Tensors, share: Tensor) -> Operation:
    if places[group.rank].nbytes != share.nbytes:
        raise ValueError("the input and this rank's output must have the same number of elements")
    # In place, NCCL leaves this rank's own part alone.
    outputs = [
        None if rank == group.rank and place.is_set_to(share) else place
        for rank, place in enumerate(places)
    ]
    return Operation(
        "all_gather", _amounts(places), [share] * group.size, outputs, transport.exchange
    )


def allgather_(group: Group, outputs: Sequence[Tensors], inputs: Tensors, *_: Any) -> Request:
    share, parts = contiguous(group, only(inputs)), only(outputs)
    checks.require_one_each(group, parts)
    checks.device_of([*parts, share])
    if not group.is_nccl or not _are_even(parts):
        places = [raw(group, part) for part in parts]
        return _request([_all_gather(group, places, share)], parts, inputs)
    flat = parts[0].new_empty(group.size, *parts[0].shape)  # which is the future's value
    gathering = _all_gather(group, flat.unbind(), inputs[0])
    carry = partial(_gather_and_copy, ranks=group.size)
    operation = replace(gathering, outputs=[*gathering.outputs, *parts], carry=carry)
    return _request([operation], [flat], [*parts, *inputs])


def _gather_and_copy(gloo: Any, inputs: Parts, outputs: Any, ranks: int) -> None:
    transport.exchange(gloo, inputs, outputs[:ranks])
    for row, part in zip(outputs[:ranks], outputs[ranks:], strict=True):
        transport.fill(part, transport.as_bytes(row))


def allgather_into_tensor_coalesced_(
    group: Group, outputs: Tensors, inputs: Tensors, *_: Any
) -> Request:
    operations = []
    for whole, share in zip(outputs, inputs, strict=True):
        checks.require_share(group, whole, share)
        places = raw(group, whole).view(group.size, raw(group, share).numel()).unbind()
        operations.append(_all_gather(group, places, raw(group, share)))
    return _request(operations, outputs, inputs)


def _allgather_base_(group: Group, whole: Tensor, share: Tensor, *_: Any) -> Request:
    for tensor in (whole, share):
        contiguous(group, tensor)
    return allgather_into_tensor_coalesced_(group, [whole], [share])


def _at_the_root(group: Group, root: int, lists: Sequence[Tensors], own: Tensor) -> Tensors:
    checks.require_rank(group, root)
    if group.rank != root:
        return []
    checks.require_one_each(group, only(lists))
    checks.require_alike(lists[0], own)
    return lists[0]


def _of_each_rank(group: Group, parts: Tensors) -> Parts:
    """The root copies its own part as a tensor, and the others go as memory."""
    own = [part if rank == group.rank else raw(group, part) for rank, part in enumerate(parts)]
    return own or [None] * group.size


def gather_(
    group: Group, outputs: Sequence[Tensors], inputs: Tensors, root: int, *_: Any
) -> Request:
    memory = contiguous(group, only(inputs))
    parts = _at_the_root(group, root, outputs, inputs[0])
    sent = _only_at(group, root, inputs[0] if parts else memory)
    terms = f"{amount(memory)} to rank {group.ranks[root]}"
    operation = Operation("gather", terms, sent, _of_each_rank(group, parts), transport.exchange)
    return _request([operation], parts, inputs)


def scatter_(
    group: Group, outputs: Tensors, inputs: Sequence[Tensors], root: int, *_: Any
) -> Request:
    memory = raw(group, only(outputs))
    parts = _at_the_root(group, root, inputs, outputs[0])
    got = _only_at(group, root, outputs[0] if parts else memory)
    terms = f"{amount(memory)} from rank {group.ranks[root]}"
    operation = Operation("scatter", terms, _of_each_rank(group, parts), got, transport.exchange)
    return _request([operation], outputs, parts)


def _all_to_all(inputs: Tensors, outputs: Tensors) -> Operation:
    dtypes = dict.fromkeys(str(part.dtype).removeprefix("torch.") for part in (*inputs, *outputs))
    terms = " and ".join(sorted(dtypes))
    return Operation("all_to_all", terms, inputs, outputs, transport.exchange, by_peer=True)


def alltoall_(group: Group, outputs: Tensors, inputs: Tensors, *_: Any) -> Request:
    for parts in (outputs, inputs):
        checks.require_one_each(group, parts)
    sent, got = ([contiguous(group, part) for part in parts] for parts in (inputs, outputs))
    return _request([_all_to_all(sent, got)], outputs, inputs)


def alltoall_base_(
    group: Group, output: Tensor, sent: Tensor, rows: Any, rows_sent: Any, *_: Any
) -> Request:
    if rows or rows_sent:
        got = checks.split_rows(group, output, rows)
        parts = checks.split_rows(group, sent, rows_sent)
    else:
        got, parts = checks.split_equally(group, output), checks.split_equally(group, sent)
    return _request([_all_to_all(parts, got)], [output], [sent])


def barrier(group: Group, tensor: Tensor, device_ids: Sequence[int], *_: Any) -> Request:
    guess = torch.device("cuda", group.ranks[group.rank] % torch.cuda.device_count())
    device = torch.device("cuda", device_ids[0]) if device_ids else group.used_device() or guess
    # On an NCCL group, the ranks' headers are the barrier.
    carry = (lambda *_: None) if group.is_nccl else (lambda gloo, *_: gloo.barrier().wait())
    return Request([Operation("barrier", carry=carry)], device, blocks_host=True)


def _transferred(group: Group, tensors: Tensors, peer: int) -> Tensor:
    if not group.is_nccl:
        raise RuntimeError("gloo does not send or receive CUDA tensors")
    checks.require_rank(group, peer)
    if not nccl_releases.TRANSFERS_TAKE_ANY_ORDER:
        return contiguous(group, only(tensors))
    return dense(group, only(tensors), "Tensors for P2P")


def send(group: Group, tensors: Tensors, peer: int, *_: Any) -> Request:
    memory = _transferred(group, tensors, peer)  # NCCL has no tags
    return _request([Operation("send", amount(memory), inputs=[memory], peer=peer)], tensors)


def recv_(group: Group, tensors: Tensors, peer: int, *_: Any) -> Request:
    memory = _transferred(group, tensors, peer)
    return _request([Operation("recv", amount(memory), outputs=[memory], peer=peer)], tensors)


def _unsupported(*_: Any) -> Request:
    raise NotImplementedError("ProcessGroupNCCL does not support this collective")


_SUPPORTED: tuple[Callable[..., Request], ...] = (
    allreduce_, allreduce_coalesced_, reduce_, broadcast_, gather_, scatter_, barrier,
    reduce_scatter_, reduce_scatter_tensor_coalesced_, _reduce_scatter_base_,
    allgather_, allgather_into_tensor_coalesced_, _allgather_base_,
    alltoall_, alltoall_base_, send, recv_,
)  # fmt: skip
KERNELS = {kernel.__name__: kernel for kernel in _SUPPORTED}
KERNELS |= dict.fromkeys(("allgather_coalesced_", "recv_any_source_"), _unsupported)
