"""What a call left behind on its rank: processes, memory and descriptors."""

import gc
import time
from dataclasses import dataclass

import psutil

from harness.ranks import descendants
from harness.ranks.config import settings

# Python and torch start these on demand and keep them. They end with the rank.
_SERVICE_PROCESSES = (
    "multiprocessing.resource_tracker",
    "multiprocessing.forkserver",
    "compile_worker",
    "torch_shm_manager",
)
# Each sub-group keeps sockets open, and a common limit is 1024 descriptors.
_DESCRIPTOR_GROWTH_LIMIT = 400
_EXIT_GRACE = 1.0


def stray_processes() -> list[str]:
    if not _unexpected_children():
        return []
    gc.collect()  # a DataLoader stops its workers when it is collected
    deadline = time.monotonic() + _EXIT_GRACE
    while (strays := _unexpected_children()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return strays


def _unexpected_children() -> list[str]:
    return [
        f"pid {pid}: {command[:200]}"
        for pid, command in descendants.running_children().items()
        if not any(service in command for service in _SERVICE_PROCESSES)
    ]


@dataclass(frozen=True)
class Footprint:
    memory: int
    descriptors: int

    @classmethod
    def measure(cls) -> "Footprint":
        import torch

        gpu_memory = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
        process = psutil.Process()
        return cls(process.memory_info().rss + gpu_memory, process.num_fds())

    def outgrew(self, earlier: "Footprint") -> bool:
        return (
            self.memory - earlier.memory > settings.growth_limit
            or self.descriptors - earlier.descriptors > _DESCRIPTOR_GROWTH_LIMIT
        )
