"""The CPU's streams, for an FSDP2 that counts on CUDA's, as before torch 2.8."""

import contextlib
import importlib
import itertools
import sys
from types import SimpleNamespace
from typing import Any

import torch

from harness.engines.standins import stand_in
from harness.engines.standins.streams import InOrderStream, do_nothing
from harness.engines.versions import has_name, mentions

_PACKAGES = ("torch.distributed._composable.fsdp", "torch.distributed.fsdp._fully_shard")
_MODULES = ("_fsdp_collectives", "_fsdp_param_group", "_fsdp_state")


class _Stream(InOrderStream):
    def record_event(self) -> InOrderStream:  # type: ignore[override]
        return InOrderStream()


class _TorchWithStreams:
    """For FSDP2's modules alone: the rest of torch must go on seeing no GPU."""

    cuda = SimpleNamespace(
        is_available=lambda: True,
        Stream=_Stream,
        current_stream=_Stream,
        Event=InOrderStream,
        stream=contextlib.nullcontext,
    )

    @staticmethod
    def split_with_sizes_copy(*args: Any, out: list[torch.Tensor], **kwargs: Any) -> None:
        """CUDA's kernel leaves version counters alone, which gathering weights again relies on."""
        torch.split_with_sizes_copy(*args, out=[tensor.data for tensor in out], **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _counts_on_cuda() -> bool:
    """It asks a stream for an event, which the CPU's cannot give, or gives as None."""
    insists = "is not None:\n                assert all_reduce_event is not None"
    has_events = has_name("torch.cpu:Stream.record_event")
    file = "distributed/fsdp/_fully_shard/_fsdp_param_group.py"
    return not has_events or mentions("torch", file, insists)


@stand_in("FSDP2's CUDA streams and copy kernel", needed=_counts_on_cuda)
def install() -> None:
    importlib.import_module(_PACKAGES[0])  # which every release has
    stream: Any = torch.cpu.Stream
    stream.record_event, stream.wait_event = _Stream.record_event, do_nothing
    for package, name in itertools.product(_PACKAGES, _MODULES):
        if module := sys.modules.get(f"{package}.{name}"):
            vars(module).update(torch=_TorchWithStreams())
