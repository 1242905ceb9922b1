"""A process group's communicators and streams, kept as ProcessGroupNCCL keeps them.

A group has one communicator for its collectives and its batched sends and receives. Unless it was
made with a `device_id`, it has one more for each peer of an unbatched send or receive, and each
connects at its first call, which blocks the CPU until all its ranks have made one.

An `async_op` runs on its communicator's stream, after what the current stream has been given. Any
other runs on the current stream. NCCL runs a communicator's calls one after another, whichever
streams they are on.
"""

import collections
import functools
import itertools
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.emulated import graphs, nccl_releases, race_reports, races, tasks, transport
from harness.emulated.deadlocks import Meeting
from harness.emulated.library import caller, native, ops
from harness.emulated.operations import Operation
from harness.emulated.tasks import Task

CUDA = 1  # in torch's numbering of device types
#: The latest calls, as torch's flight recorder has them.
history: collections.deque[dict[str, Any]] = collections.deque(maxlen=20)

_stream_ids = itertools.count(-1, -1)


class Request(NamedTuple):
    """One call of torch's, or a batch of them."""

    operations: list[Operation]
    device: torch.device
    results: Sequence[Tensor] = ()  # its future's value
    kept: Sequence[Tensor] = ()  # from being freed, until it is waited for
    blocks_host: bool = False  # when it is waited for
    is_async: bool = True


class Communicator:
    def __init__(self, name: str, title: str, device: torch.device) -> None:
        self.name = name
        self.stream = torch.Stream(
            stream_id=next(_stream_ids), device_index=device.index, device_type=CUDA
        )
        self.last_call = torch.Event("cuda")
        self.last_tasks: list[int] = []
        race_reports.nccl_streams[self.stream.stream_id] = title
        weakref.finalize(self, race_reports.nccl_streams.pop, self.stream.stream_id).atexit = False


class Group:
    """gloo takes CUDA tensors too, and is served here with `is_nccl` off."""

    def __init__(self, gloo: Any, name: str, ranks: Sequence[int], is_nccl: bool) -> None:
        """`ranks` are the global ones, and empty for the default group."""
        self._gloo, self.is_nccl = gloo, is_nccl
        self.rank, self.size = gloo.rank(), gloo.size()
        self.ranks = tuple(ranks or range(self.size))
        members = ", ".join(map(str, self.ranks))
        self.title = f"group {name} (ranks {members})" if ranks else "the default group"
        self.bound_device: torch.device | None = None
        self.batch: list[Request] | None = None
        self._communicators: dict[tuple[torch.device, int | None], Communicator] = {}
        self._issued: collections.Counter[str] = collections.Counter()
        tasks.issued_by_group[self.title] = self._issued

    def used_device(self) -> torch.device | None:
        return next((device for device, _ in self._communicators), None)

    def connect_eagerly(self, device: torch.device) -> None:
        self._communicator(device, None, Operation("the set-up"))
        self.bound_device = device

    def finish(self) -> None:
        for communicator in self._communicators.values():
            tasks.wait_for(communicator.last_tasks)
            communicator.last_call.synchronize()

    def issue(self, request: Request, is_batch: bool = False) -> Any:
        """Returns its boxed handle."""
        current = torch.accelerator.current_stream(request.device)
        first = request.operations[0]
        is_alone = not is_batch and self.batch is None
        has_pairs = nccl_releases.HAS_PAIR_COMMUNICATORS and not self.bound_device
        peer = first.peer if is_alone and has_pairs else None
        communicator = self._communicator(request.device, peer, first)
        if self.batch is not None:
            self.batch.append(request)
            return ops.new_work(current, [], request.results, [], False)
        stream = communicator.stream if request.is_async or not self.is_nccl else current
        if native.watches():  # shardcheck's own calls must order nothing
            stream.wait_stream(current)
            stream.wait_event(communicator.last_call)
        if graphs.is_capturing():
            ids = []
            _note(request.operations, stream)
            operations = [operation.on_host() for operation in request.operations]
            graphs.capture(functools.partial(self._replay, operations, communicator))
        else:
            ids = self._submit_all(request.operations, communicator, stream)
        communicator.last_call.record(stream)

        kept = request.kept if stream != current else []
        if first.peer is not None and nccl_releases.TRANSFERS_RECORD_STREAM:
            for tensor in kept:
                tensor.record_stream(stream)
            kept = []
        blocks = request.blocks_host or not self.is_nccl or _waits_block()
        work = ops.new_work(stream, ids, request.results, kept, blocks)
        if not self.is_nccl:  # the program's own CPU tensors go through the same gloo group
            tasks.wait_for(ids)
        elif blocks and not request.is_async:
            dist.Work.unbox(work).wait()
        return work

    def _replay(self, operations: Sequence[Operation], communicator: Communicator) -> None:
        """A graph's branches may run side by side, so later work waits only for the memory."""
        current = torch.accelerator.current_stream()
        _note(operations, current)
        with races.unwatched():
            self._submit_all(operations, communicator, current)

    def _communicator(
        self, device: torch.device, peer: int | None, first: Operation
    ) -> Communicator:
        if self.bound_device not in (None, device):
            raise dist.DistBackendError(
                "Attempt to perform collective on tensor not on device passed to init_process_group"
            )
        if known := self._communicators.get((device, peer)):
            return known
        name = self.title
        if peer is not None:
            name += f" between {min(self.rank, peer)} and {max(self.rank, peer)}"
        communicator = Communicator(name, self.title, device)
        if self.is_nccl and peer != self.rank:
            connecting = Operation("connect", peer=peer, card=_card(device))
            call = f"{self._described(first)} (a first call on {device}, which waits to connect)"
            task = self._task(connecting, communicator, communicator.stream, call)
            tasks.submit(task)
            tasks.wait_for([task.id])
        self._communicators[device, peer] = communicator
        return communicator

    def _submit_all(
        self, operations: Sequence[Operation], communicator: Communicator, stream: torch.Stream
    ) -> list[int]:
        """A batch's sends and receives run side by side, and its collectives in turn."""
        transfers: list[int] = []
        collectives: list[int] = []
        for operation in operations:
            task = self._task(operation, communicator, stream, self._described(operation))
            task.after.difference_update(transfers)
            task.after.update(communicator.last_tasks)
            if operation.peer is None:
                task.after.update(collectives[-1:])
                collectives.append(task.id)
            else:
                task.after.difference_update(collectives)
                transfers.append(task.id)
            tasks.submit(task)
        communicator.last_tasks = [*transfers, *collectives]
        return communicator.last_tasks

    def _described(self, operation: Operation) -> str:
        words = f"{operation.name} of {operation.terms}" if operation.terms else operation.name
        if operation.peer is not None:
            words += f" {'to' if operation.inputs else 'from'} rank {self.ranks[operation.peer]}"
        return f"{words} on {self.title}, at {caller()}"

    def _task(
        self, operation: Operation, communicator: Communicator, stream: torch.Stream, call: str
    ) -> Task:
        reads = [*{id(part): part for part in operation.inputs if part is not None}.values()]
        writes = [part for part in operation.outputs if part is not None]
        meeting = self._meeting(operation, communicator)
        operation = operation.on_host()
        run: Callable[[], object]
        if self.is_nccl:
            run = functools.partial(operation.carry_out, self._gloo, self.ranks, meeting, call)
        else:
            run = functools.partial(
                operation.carry, self._gloo, operation.inputs, operation.outputs
            )
        history.append(
            {
                "profiling_name": f"nccl:{operation.name}",
                "input_sizes": [tuple(part.shape) for part in reads],
                "collective_seq_id": meeting.number,
            }
        )
        task, *after = ops.add_task(operation.name, stream, reads, writes)
        abort = functools.partial(transport.abort, self._gloo)
        return Task(task, set(after), run, call, meeting if self.is_nccl else None, abort)

    def _meeting(self, operation: Operation, communicator: Communicator) -> Meeting:
        channel, ranks, peer = communicator.name, self.ranks, operation.peer
        if peer is not None:
            ranks = (self.ranks[min(self.rank, peer)], self.ranks[max(self.rank, peer)])
            if operation.inputs:
                channel += f", from {self.rank} to {peer}"
            elif operation.outputs:
                channel += f", from {peer} to {self.rank}"
        # A rank that sends to itself makes both halves of the call.
        counted = channel + operation.name if peer == self.rank else channel
        self._issued[counted] += 1
        return Meeting(channel, self._issued[counted] - 1, ranks)


def _note(operations: Sequence[Operation], stream: torch.Stream) -> None:
    """Tells race detection of them, and runs nothing."""
    for operation in operations:
        reads = [part for part in operation.inputs if part is not None]
        writes = [part for part in operation.outputs if part is not None]
        task, *_ = ops.add_task(operation.name, stream, reads, writes)
        native.end_task(task)


def _card(device: torch.device) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[device.index].strip() if visible else str(device.index)
    return f"{os.environ.get('NCCL_HOSTID', socket.gethostname())} {card}"[-100:]


def _waits_block() -> bool:
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").lower() in ("1", "y", "yes", "t", "true")
