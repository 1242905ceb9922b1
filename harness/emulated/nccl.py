"""Gives torch a `ProcessGroupNCCL`, so that it makes its `nccl` groups as it does on a GPU."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from harness.emulated import collectives, transfers
from harness.emulated.communicator import Communicator

TIMEOUT = timedelta(minutes=10)
VERSION = (2, 27, 0)

_CLASS_NAMES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_library = torch.library.Library("c10d", "IMPL")
# Without a reference from Python, a group's backend would turn into a plain gloo.
_backends: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_before_batch: list[transfers.Transfer] = []


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    supports_coalescing, supports_splitting = True, False

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()
            self._timeout = TIMEOUT

    def __init__(self, store: Any, rank: int, size: int, options: Any = None, *_: Any) -> None:
        super().__init__(store, rank, size, getattr(options, "_timeout", options) or TIMEOUT)

    def name(self) -> str:
        return "nccl"

    def _idle(self, *_: Any, **__: Any) -> None:
        pass

    eager_connect_single_device = _group_start = _group_end = _add_ephemeral_timeout = _idle


def _kernel(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
    names = [argument.name for argument in getattr(torch.ops.c10d, name).default._schema.arguments]
    position = names.index("process_group")

    def kernel(*arguments: Any) -> Any:
        # Below what the caller has switched on, as a compiled kernel would be.
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            group = Communicator(arguments[position])
            return collective(*arguments[:position], group, *arguments[position + 1 :])

    return torch._disable_dynamo(kernel)  # which would trace it, as it cannot NCCL


def _start_batch(group: Any, device: torch.device) -> None:
    _before_batch[:] = transfers.unfinished()


def _end_batch(group: Any, device: torch.device) -> transfers.Transfer:
    batch = [each for each in transfers.unfinished() if each not in _before_batch]
    return transfers.Transfer(*(each.wait for each in batch))


def _split_group(parent_pg: Any = None, split_ranks: Any = (), **settings: Any) -> Any:
    """As a new group of this rank's part, since a split of gloo's would be a plain gloo."""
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
            _backends[self] = backend
        register(self, device, kind, backend)

    def finish_and_destroy(group: Any = None) -> None:
        transfers.finish_all()
        destroy(group)

    group._register_backend = register_and_keep
    group._start_coalescing, group._end_coalescing = _start_batch, _end_batch
    for module in (dist, dist.distributed_c10d):
        vars(module).update(destroy_process_group=finish_and_destroy)
    for module in (dist, dist.distributed_c10d, dist.device_mesh):
        vars(module).update(split_group=_split_group)


def install() -> None:
    bindings = torch._C._distributed_c10d
    for module in (dist, dist.distributed_c10d, bindings):
        vars(module).update(dict.fromkeys(_CLASS_NAMES, ProcessGroupNCCL))
    for module in (dist.distributed_c10d, dist.constants):
        vars(module).update(_NCCL_AVAILABLE=True, default_pg_nccl_timeout=TIMEOUT)
    vars(bindings).update(_dump_nccl_trace=getattr(bindings, "_dump_fr_trace", None))
    vars(torch.cuda.nccl).update(version=lambda: VERSION)
    _extend_groups()
    for name, collective in collectives.KERNELS.items():
        _library.impl(name, _kernel(name, collective), "CUDA")
