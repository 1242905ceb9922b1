"""A device for Gemini to keep chunks on, which it can tell from the host it offloads them to."""

from typing import Any

import torch

from harness.engines.standins import stand_in

DEVICE_BYTES = 2**30


class DeviceName(str):
    """torch reads the string, and allocates on the CPU. Gemini reads `type`."""

    type = "cuda"


class TorchWithoutPinning:
    """Only a CUDA build can pin memory. Gemini still keeps the host copies that it would pin."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def empty(*size: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return torch.empty(*size, **kwargs)


class ChunkMemoryMonitor:
    """Reports a device that holds Gemini's chunks and nothing else."""

    def __init__(self, chunk_manager: Any) -> None:
        self._bytes_by_device = chunk_manager.total_mem

    def start(self) -> None:
        pass

    def finish(self) -> int:
        return self._bytes_by_device["cuda"]


@stand_in("Gemini's device and pinned memory")
def install_device() -> None:
    """Goes on top of the accelerator's stand-in."""
    from colossalai.accelerator import get_accelerator
    from colossalai.zero.gemini.chunk import chunk

    device = DeviceName("cpu")
    get_accelerator().get_current_device = lambda: device
    chunk.torch = TorchWithoutPinning()


@stand_in("the memory figures of Gemini's auto placement")
def install_memory_figures() -> None:
    from colossalai.legacy.utils import memory
    from colossalai.zero.gemini import gemini_mgr

    class Collector(gemini_mgr.ChunkMemStatsCollector):
        def __init__(self, chunk_manager: Any, *args: Any) -> None:
            super().__init__(chunk_manager, *args)
            self._mem_monitor = ChunkMemoryMonitor(chunk_manager)

    gemini_mgr.ChunkMemStatsCollector = Collector
    memory.colo_device_memory_capacity = lambda device: DEVICE_BYTES
