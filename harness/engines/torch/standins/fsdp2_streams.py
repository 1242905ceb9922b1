"""The CPU's streams, for an FSDP2 that asks `torch.cuda` for its own, as in torch 2.5.1."""

import contextlib
import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch

from harness.engines.standins import stand_in
from harness.engines.standins.streams import InOrderStream

_PACKAGE = "torch.distributed._composable.fsdp"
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


def _names_cuda() -> bool:
    """Later releases ask the mesh's device for streams."""
    importlib.import_module(_PACKAGE)
    module = sys.modules.get(f"{_PACKAGE}._fsdp_param_group")
    return module is not None and "cuda" in module.FSDPCommContext.lazy_init.__code__.co_names


@stand_in("FSDP2's CUDA streams and copy kernel", needed=_names_cuda)
def install() -> None:
    for name in _MODULES:
        vars(sys.modules[f"{_PACKAGE}.{name}"]).update(torch=_TorchWithStreams())
