"""The CPU, for code that names CUDA outright: `.cuda()`, `device="cuda"`, `backend="nccl"`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from harness.engines.standins import stand_in
from harness.engines.standins.streams import InOrderStream, do_nothing

CPU = torch.device("cpu")


def _on_cpu(value: Any) -> Any:
    """`value` stands where a device may, and there a number is a GPU's."""
    if isinstance(value, str | torch.device):
        return CPU if str(value).startswith("cuda") else value
    return CPU if type(value) is int else value


class _CudaOnCpu(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if function is Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def _with_gloo_for_nccl(function: Callable[..., Any]) -> Callable[..., Any]:
    def swapped(value: Any) -> Any:
        return "gloo" if isinstance(value, str) and value == "nccl" else value

    @functools.wraps(function)
    def with_gloo(*args: Any, **kwargs: Any) -> Any:
        return function(*map(swapped, args), **{key: swapped(v) for key, v in kwargs.items()})

    return with_gloo


@stand_in("the CPU for .cuda(), CUDA devices and NCCL")
def install() -> None:
    _CudaOnCpu().__enter__()
    for name in ("cuda", "pin_memory"):
        setattr(Tensor, name, lambda self, *args, **kwargs: self)
    idle = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")
    vars(torch.cuda).update(dict.fromkeys(idle, do_nothing))
    vars(torch.cuda).update(current_device=lambda: 0, current_stream=InOrderStream)
    for name in ("init_process_group", "new_group"):
        setattr(dist, name, _with_gloo_for_nccl(getattr(dist, name)))

    wrap = DistributedDataParallel.__init__

    def without_devices(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *a: Any, **k: Any
    ) -> None:
        wrap(self, module, None, None, *a, **k)

    DistributedDataParallel.__init__ = without_devices  # type: ignore[method-assign]
