"""Gives torch a `ProcessGroupNCCL`, so that it makes its `nccl` groups as it does on a GPU."""

import os
import pickle
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from harness.emulated import collectives, communicator
from harness.emulated.communicator import Group, Request
from harness.emulated.tracing import untraced

TIMEOUT = timedelta(minutes=10)

_CLASS_NAMES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_library = torch.library.Library("c10d", "IMPL")
# Without a reference from Python, a group's backend would turn into a plain gloo.
_backends: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_groups: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    supports_coalescing = supports_splitting = True
    process_group: Callable[[], Any]  # a weak reference

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()
            self._timeout = TIMEOUT

    def __init__(self, store: Any, rank: int, size: int, options: Any = None, *_: Any) -> None:
        """All groups share their gloo devices, as each has a thread that wakes every 10 ms.

        An idle NCCL group costs next to nothing, so programs make hundreds and never end them.
        """
        timeout = getattr(options, "_timeout", options) or TIMEOUT
        store = _unused_part(store, rank, size)
        self._device_key = os.getpid(), os.environ.get("GLOO_SOCKET_IFNAME")
        alike = (other for other in _backends.values() if other._device_key == self._device_key)
        if (earlier := next(alike, None)) is not None:
            shared = type(earlier.options)()
            shared._devices, shared._threads = earlier.options._devices, earlier.options._threads
            shared._timeout = timeout
            super().__init__(store, rank, size, shared)
        else:
            super().__init__(store, rank, size, timeout)
        # Or a rank that ends the group unused, as NCCL allows, breaks a peer's connecting.
        super().barrier(dist.BarrierOptions()).wait()  # type: ignore[misc]
        self._global_ranks = getattr(options, "global_ranks_in_group", [])

    def name(self) -> str:
        return "nccl"

    def eager_connect_single_device(self, device: Any) -> None:
        _group_of(self.process_group(), self._global_ranks).connect_eagerly(device)

    def _idle(self, *_: Any, **__: Any) -> None:
        pass

    perform_nocolor_split = _group_start = _group_end = _add_ephemeral_timeout = _idle


def _unused_part(store: Any, rank: int, size: int) -> Any:
    """torchrun's store outlives a group, and gloo would connect to the addresses of the last one.

    Tests often make and destroy the default group one after another, each time under one name.
    """
    if size == 1:
        return store
    generation = store.add(f"joins of rank {rank} of {size}", 1)
    return dist.PrefixStore(f"{size} ranks, generation {generation}", store)


def _group_of(process_group: Any, ranks: Sequence[int] = ()) -> Group:
    """`ranks` are for a group that torch has not registered yet."""
    if process_group not in _groups:
        backend = process_group._get_backend(torch.device("cuda"))
        gloo = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG
        is_nccl = isinstance(gloo, ProcessGroupNCCL) or process_group.name() == "nccl"
        if process_group is not dist.group.WORLD:
            ranks = [*dist.distributed_c10d._world.pg_group_ranks.get(process_group, ranks)]
        _groups[process_group] = Group(gloo, process_group.group_name, ranks, is_nccl)
    return _groups[process_group]


def _kernel(name: str, collective: Callable[..., Request]) -> Callable[..., Any]:
    schema = getattr(torch.ops.c10d, name).default._schema
    names = [argument.name for argument in schema.arguments]

    def kernel(*arguments: Any) -> Any:
        named = dict(zip(names, arguments, strict=False))  # torch leaves out trailing defaults
        # Below what the caller has switched on, as a compiled kernel would be.
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            group = _group_of(dist.ProcessGroup.unbox(named.pop("process_group")))
            request = collective(group, *named.values())
            request = request._replace(is_async=named.get("async_op", True))
            work = group.issue(request)
        return (arguments[0], work) if len(schema.returns) == 2 else work

    return untraced(kernel)


def _start_batch(process_group: Any, device: torch.device) -> None:
    _group_of(process_group).batch = []


def _end_batch(process_group: Any, device: torch.device) -> dist.Work | None:
    group = _group_of(process_group)
    batch, group.batch = group.batch, None
    if not batch:
        return None
    operations = [operation for request in batch for operation in request.operations]
    kept = [tensor for request in batch for tensor in request.kept]
    whole = Request(operations, batch[0].device, kept=kept, is_async=batch[-1].is_async)
    return dist.Work.unbox(group.issue(whole, is_batch=True))


def _split_group(parent_pg: Any = None, split_ranks: Any = (), **settings: Any) -> Any:
    """As a new group of this rank's part, since a split of gloo's would be a plain gloo."""
    if not split_ranks:
        raise ValueError("split_ranks cannot be None or empty")
    if dist.distributed_c10d._get_default_group().bound_device_id is None:
        raise RuntimeError(
            "No device associated with the default pg, not safe to split any process groups"
        )
    parent: Any = parent_pg or dist.group.WORLD
    own = next((part for part in split_ranks if parent.rank() in part), None)
    if own is None:
        return None
    ranks = [dist.get_global_rank(parent, rank) for rank in own]
    settings["backend"] = settings.get("backend") or dist.get_backend(parent)
    return dist.new_group(ranks, use_local_synchronization=True, **settings)


def _extend_groups() -> None:
    group: Any = dist.ProcessGroup
    register, destroy = group._register_backend, dist.destroy_process_group

    def register_and_keep(self: Any, device: Any, kind: Any, backend: Any = None) -> None:
        if isinstance(backend, ProcessGroupNCCL):
            _backends[self], backend.process_group = backend, weakref.ref(self)
        register(self, device, kind, backend)

    def finish_and_destroy(group: Any = None) -> None:
        is_the_world = group is None or group is dist.group.WORLD
        for process_group, ending in list(_groups.items()):
            if is_the_world or process_group is group:
                ending.finish()
        destroy(group)

    group._register_backend = register_and_keep
    group._start_coalescing, group._end_coalescing = _start_batch, _end_batch
    for module in (dist, dist.distributed_c10d):
        vars(module).update(destroy_process_group=finish_and_destroy)
    for module in (dist, dist.distributed_c10d, dist.device_mesh):
        vars(module).update(split_group=_split_group)


def _flight_record(*_: Any, **__: Any) -> bytes:
    return pickle.dumps({"entries": list(communicator.history)})


def install() -> None:
    bindings = torch._C._distributed_c10d
    for module in (dist, dist.distributed_c10d, bindings):
        vars(module).update(dict.fromkeys(_CLASS_NAMES, ProcessGroupNCCL))
    for module in (dist.distributed_c10d, dist.constants):
        vars(module).update(_NCCL_AVAILABLE=True, default_pg_nccl_timeout=TIMEOUT)
    vars(bindings).update(_dump_nccl_trace=_flight_record)
    _extend_groups()
    for name, collective in collectives.KERNELS.items():
        _library.impl(name, _kernel(name, collective), "CUDA")
