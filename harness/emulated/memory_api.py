"""Answers `torch.cuda.memory` from the counts that native/memory.h keeps.

Emulated GPUs allocate each tensor by itself, at its exact size, and cache nothing. So reserved,
active and requested bytes all equal the allocated ones, and each block is a segment.
"""

import contextlib
import ctypes
import enum
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from harness.emulated import gpu, stand_ins
from harness.emulated.bindings import bind, bind_in_modules, nothing, refusal, setting
from harness.emulated.library import native

_PINNED = -1  # in place of a device's index
_POOLS = ("all", "small_pool", "large_pool")
_FIELDS = ("current", "peak", "allocated", "freed")

_fractions: dict[int, float] = {}
_raw_blocks: dict[int, torch.Tensor] = {}  # by address


class _Statistic(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS)

    def as_dict(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _FIELDS}


class _Usage(ctypes.Structure):
    _fields_ = (("bytes", _Statistic * len(_POOLS)), ("blocks", _Statistic * len(_POOLS)))


native.memory_usage.restype = ctypes.POINTER(_Usage)


def _usage(index: int) -> _Usage:
    if not _PINNED <= index < native.count_devices():
        raise RuntimeError(f"Invalid device argument {index}")
    return native.memory_usage(index).contents


def bytes_in_use(index: int) -> int:
    return _usage(index).bytes[0].current


def was_used(index: int) -> bool:
    return _usage(index).bytes[0].peak > 0


def free_and_total_bytes(index: int) -> tuple[int, int]:
    return gpu.MEMORY_BYTES - bytes_in_use(index), gpu.MEMORY_BYTES


def _by_pool(statistics: Any) -> dict[str, dict[str, int]]:
    return {pool: statistics[position].as_dict() for position, pool in enumerate(_POOLS)}


def _statistics(index: int) -> dict[str, Any]:
    usage, unused = _usage(index), _Usage()
    sizes = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    events = ("num_alloc_retries", "num_ooms", "num_oom_rejections", "num_sync_all_streams")
    return {
        **dict.fromkeys(sizes, _by_pool(usage.bytes)),
        **dict.fromkeys(("allocation", "active", "segment"), _by_pool(usage.blocks)),
        **dict.fromkeys(("inactive_split", "inactive_split_bytes"), _by_pool(unused.blocks)),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), _Statistic().as_dict()),
        **dict.fromkeys(events, 0),
        "num_device_alloc": usage.blocks[0].allocated,
        "num_device_free": usage.blocks[0].freed,
        "max_split_size": -1,
        "reserved_bytes_by_private_pools": {},
    }


def _host_statistics() -> dict[str, Any]:
    sizes, blocks = _usage(_PINNED).bytes[0], _usage(_PINNED).blocks[0]
    no_time = dict.fromkeys(("total", "max", "min", "count", "avg"), 0)
    return {
        **dict.fromkeys(("allocated_bytes", "active_bytes"), sizes.as_dict()),
        **dict.fromkeys(("allocations", "active_requests"), blocks.as_dict()),
        **dict.fromkeys(("host_alloc_time", "host_free_time"), no_time),
        "num_host_alloc": blocks.allocated,
        "num_host_free": blocks.freed,
    }


def _reset_peaks(index: int = _PINNED) -> None:
    for statistic in (*_usage(index).bytes, *_usage(index).blocks):
        statistic.peak = statistic.current


def _reset_totals(index: int = _PINNED) -> None:
    for statistic in (*_usage(index).bytes, *_usage(index).blocks):
        statistic.allocated = statistic.freed = 0


def _snapshot(*_: Any) -> dict[str, Any]:
    stand_ins.note("CUDA's memory snapshots, by empty ones")
    return {
        "segments": [],
        "device_traces": [[] for _ in range(native.count_devices())],
        "allocator_settings": {},
        "external_annotations": [],
    }


def _set_fraction(fraction: float, index: int) -> None:
    stand_ins.note("a limit on a GPU's memory, by none")
    _fractions[index] = fraction


def _allocate(size: int, stream: int) -> int:
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        block = torch.empty(size, dtype=torch.uint8, device="cuda")
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def _free(address: int) -> None:
    if address and _raw_blocks.pop(address, None) is None:
        raise RuntimeError(f"invalid device pointer: {address:#x}")


class MemPool:
    """A pool decides only which addresses tensors get, so all share the device's memory."""

    _numbers = itertools.count(1)

    def __init__(self, allocator: Any = None, *_: Any, **__: Any) -> None:
        self.allocator, self.id = allocator, (0, next(self._numbers))
        self._users = 1
        stand_ins.note("CUDA's memory pools, by one for each device")

    def use_count(self) -> int:
        return self._users

    def snapshot(self, *_: Any, **__: Any) -> list[Any]:
        return _snapshot()["segments"]


@contextlib.contextmanager
def _use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    pool._users += 1
    try:
        yield
    finally:
        pool._users -= 1


class _Cudart:
    """What `torch.cuda.cudart()` returns: the few calls of CUDA's runtime that torch binds."""

    class cudaError(enum.IntEnum):
        success = 0

    cudaMemGetInfo = staticmethod(free_and_total_bytes)
    cudaStreamCreate = cudaStreamDestroy = staticmethod(refusal("cudaStreamCreate"))

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        stand_ins.note("cudaHostRegister, by memory that stays pageable")
        return self.cudaError.success

    def _succeed(self, *_: Any) -> int:
        return self.cudaError.success

    cudaHostUnregister = cudaProfilerStart = cudaProfilerStop = _succeed

    def cudaGetErrorString(self, error: int) -> str:
        return "no error"


def install() -> None:
    caching = "_cuda_cudaCachingAllocator_"
    bind(
        {
            "_cuda_memoryStats": _statistics,
            "_cuda_resetPeakMemoryStats": _reset_peaks,
            "_cuda_resetAccumulatedMemoryStats": _reset_totals,
            "_cuda_hostMemoryStats": _host_statistics,
            "_cuda_resetPeakHostMemoryStats": _reset_peaks,
            "_cuda_resetAccumulatedHostMemoryStats": _reset_totals,
            "_host_emptyCache": nothing,
            "_cuda_getMemoryFraction": lambda index: _fractions.get(index, 1.0),
            "_cuda_setMemoryFraction": _set_fraction,
            "_cuda_getAllocatorBackend": lambda: "native",
            "_cuda_memorySnapshot": _snapshot,
            "_cuda_record_memory_history": nothing,
            "_cuda_record_memory_history_legacy": nothing,
            "_cuda_isHistoryEnabled": lambda: False,
            "_cuda_attach_out_of_memory_observer": nothing,
            **setting("_cuda_getMemoryMetadata", "_cuda_setMemoryMetadata", ""),
            **setting(caching + "is_enabled", caching + "enable", True),
            caching + "set_allocator_settings": nothing,
            caching + "raw_alloc": _allocate,
            caching + "raw_delete": _free,
            "_cuda_customAllocator": refusal("CUDAPluggableAllocator"),
            "_cuda_getAllocator": refusal("CUDAPluggableAllocator"),
            "_cuda_changeCurrentAllocator": refusal("CUDAPluggableAllocator"),
            "_accelerator_isAllocatorInitialized": lambda: True,
            "_accelerator_getDeviceStats": _statistics,
            "_accelerator_getMemoryInfo": free_and_total_bytes,
            "_accelerator_resetPeakStats": _reset_peaks,
            "_accelerator_resetAccumulatedStats": _reset_totals,
            "_accelerator_emptyHostCache": nothing,
        }
    )
    bind_in_modules({"MemPool": MemPool, "use_mem_pool": _use_mem_pool, "_cudart": _Cudart()})
