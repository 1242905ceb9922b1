"""Answers `pynvml`, where nvidia-ml-py is installed, from gpu.py.

torch's `utilization`, `temperature` and their like go through it. A handle is a GPU's number. Any
query that is not listed here raises NVML's own error for one that a GPU does not support.
"""

import os
import sys
from types import SimpleNamespace
from typing import Any, NoReturn

from harness.emulated import gpu, stand_ins

_MEMORY_CLOCK = 2  # among NVML's kinds of clock


def _used_bytes(number: int) -> int:
    """By this process: it does not know of the others."""
    memory_api = sys.modules.get("harness.emulated.memory_api")
    visible = gpu.visible_numbers()
    if memory_api is None or number not in visible:
        return 0
    return memory_api.bytes_in_use(visible.index(number))


def _memory(number: int, version: Any = None) -> SimpleNamespace:
    used, total = _used_bytes(number), gpu.MEMORY_BYTES
    return SimpleNamespace(total=total, used=used, free=total - used, reserved=0)


def _processes(number: int) -> list[SimpleNamespace]:
    used = _used_bytes(number)
    return [SimpleNamespace(pid=os.getpid(), usedGpuMemory=used)] if used else []


def _idle(reading: Any) -> Any:
    stand_ins.note(gpu.IDLE_READINGS)
    return reading


def _megahertz(number: int, kind: int) -> int:
    properties = gpu.properties(number)
    kilohertz = properties.memory_clock_rate if kind == _MEMORY_CLOCK else properties.clock_rate
    return kilohertz // 1000


def _cpu_mask(number: int, words: int, *_: Any) -> list[int]:
    """Every core that this process may use is as near to the GPU as any other."""
    mask = sum(1 << core for core in os.sched_getaffinity(0))
    return [(mask >> 64 * word) % 2**64 for word in range(words)]


def install(pynvml: Any) -> None:
    def handle(name: int | str | bytes) -> int:
        number = gpu.number_named(name.decode() if isinstance(name, bytes) else str(name))
        if number is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return number

    def unsupported(name: str) -> NoReturn:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    queries = {
        "Count": gpu.count,
        "HandleByIndex": handle,
        "HandleByUUID": handle,
        "HandleByPciBusId": handle,
        "Index": lambda number: number,
        "Name": lambda number: gpu.NAME,
        "UUID": gpu.uuid_name,
        "PciInfo": lambda number: SimpleNamespace(busId=gpu.pci_address(number)),
        "CudaComputeCapability": lambda number: gpu.capability(),
        "MemoryInfo": _memory,
        "ComputeRunningProcesses": _processes,
        "GraphicsRunningProcesses": lambda number: [],
        "UtilizationRates": lambda number: _idle(SimpleNamespace(gpu=0, memory=0)),
        "Temperature": lambda number, sensor: _idle(gpu.IDLE_CELSIUS),
        "PowerUsage": lambda number: _idle(1000 * gpu.IDLE_WATTS),
        "EnforcedPowerLimit": lambda number: 1000 * gpu.MOST_WATTS,
        "PowerManagementLimit": lambda number: 1000 * gpu.MOST_WATTS,
        "ClockInfo": _megahertz,
        "MaxClockInfo": _megahertz,
        "CpuAffinity": _cpu_mask,
        "CpuAffinityWithinScope": _cpu_mask,
    }
    vars(pynvml).update(
        {f"nvmlDeviceGet{name}": query for name, query in queries.items()},
        nvmlInitWithFlags=lambda flags: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: gpu.DRIVER_VERSION,
        nvmlSystemGetCudaDriverVersion=gpu.cuda_version_number,
        nvmlSystemGetCudaDriverVersion_v2=gpu.cuda_version_number,
        nvmlDeviceSetCpuAffinity=lambda number: None,
        _nvmlGetFunctionPointer=unsupported,
    )
