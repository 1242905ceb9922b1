"""What FSDP's CPU offload asks of a device: pinned memory, a stream, and not to be the CPU."""

from typing import Any

import torch

from harness.engines.standins import stand_in


class _BothDevices:
    """The CPU in both its roles: a tensor on it is on the compute device, and off it too."""

    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return True


@stand_in("FSDP's offload device")
def install() -> None:
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    # A copy, as the real one is: whoever goes on with the unpinned tensor must be found out.
    torch.Tensor.pin_memory = lambda self, device=None: self.clone()  # type: ignore[method-assign]
    torch.cpu.Stream.synchronize = lambda self: None  # type: ignore[attr-defined]

    prepare = FlatParamHandle.prepare_gradient_for_backward

    # FSDP knows the last step's offloaded gradient only by its lying on another device, and
    # would otherwise add to it.
    def prepare_beside_another_device(handle: Any) -> None:
        device = handle.device
        if handle._offload_params:
            handle.device = _BothDevices()
        try:
            prepare(handle)
        finally:
            handle.device = device

    FlatParamHandle.prepare_gradient_for_backward = prepare_beside_another_device  # type: ignore[method-assign]
