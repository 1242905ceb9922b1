"""The one description of an emulated GPU and its software.

torch (probes.py), NVML (nvml.py), nvcc and nvidia-smi (toolkit/) all answer from it. The sizes are
those of an A100 with 80 GiB. This module does not import torch.
"""

import functools
import os
import runpy
import uuid
from dataclasses import dataclass

from harness.building import BuildError, package_folder

CAPABILITY = "SHARDCHECK_COMPUTE_CAPABILITY"
# Older GPUs lack bf16 and flash attention, and emulated ones would not refuse those.
CAPABILITIES = ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")

NAME = "emulated GPU"
DEVICES = 8
MEMORY_BYTES = 80 * 2**30
DRIVER_VERSION = "580.65.06"
NCCL_VERSION = (2, 27, 0)
CUDNN_VERSION = (9, 10, 2)
_CUDA_VERSION_OF_A_CPU_BUILD = "12.8"

# What its sensors read. Nothing is measured: these are an idle GPU's.
IDLE_READINGS = "a GPU's load, temperature and power, by those of an idle one"
IDLE_CELSIUS = 30
IDLE_WATTS = 60
MOST_WATTS = 400


@dataclass(frozen=True)
class Properties:
    """What `torch.cuda.get_device_properties` returns. Clock rates are in kHz."""

    major: int
    minor: int
    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    name: str = NAME
    gcnArchName: str = NAME  # NVIDIA's GPUs repeat their name here
    total_memory: int = MEMORY_BYTES
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 2**16
    warp_size: int = 32
    L2_cache_size: int = 40 * 2**20
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 163 * 2**10
    shared_memory_per_multiprocessor: int = 164 * 2**10
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120


def properties(number: int) -> Properties:
    """`number` counts the machine's GPUs, as nvidia-smi does, and not only the visible ones."""
    major, minor = capability()
    identifier = uuid.uuid5(uuid.NAMESPACE_OID, f"{NAME} {number}")
    return Properties(major=major, minor=minor, uuid=identifier, pci_bus_id=number + 1)


def uuid_name(number: int) -> str:
    return f"GPU-{properties(number).uuid}"


def pci_address(number: int) -> str:
    return f"00000000:{properties(number).pci_bus_id:02X}:00.0"


def capability() -> tuple[int, int]:
    stated = os.environ.get(CAPABILITY) or CAPABILITIES[0]
    if stated not in CAPABILITIES:
        raise ValueError(f"{CAPABILITY} is {stated!r}; choose from {', '.join(CAPABILITIES)}")
    major, minor = stated.split(".")
    return int(major), int(minor)


def visible_numbers() -> list[int]:
    """The number of each of this process's devices. `CUDA_VISIBLE_DEVICES` may hold UUIDs."""
    stated = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not stated:
        return list(range(DEVICES))
    numbers = []
    for index, name in enumerate(part.strip() for part in stated.split(",")):
        if name.isdigit():
            numbers.append(int(name))
        else:
            named = (number for number in range(DEVICES) if uuid_name(number).startswith(name))
            numbers.append(next(named, index))
    return numbers


def count() -> int:
    """How many GPUs the machine has, visible or not."""
    return max(DEVICES, 1 + max(visible_numbers()))


def number_named(name: str) -> int | None:
    """Of the GPU with this number, UUID or PCI address."""
    for number in range(count()):
        address = pci_address(number).lower()
        if name.lower() in (str(number), uuid_name(number).lower(), address, address[4:]):
            return number
    return None


@functools.cache
def cuda_version() -> str:
    """Such as "12.8". A CUDA build of torch keeps its own."""
    try:
        built_with = runpy.run_path(str(package_folder("torch") / "version.py"))["cuda"]
    except BuildError:  # this Python has no torch
        built_with = None
    return built_with or _CUDA_VERSION_OF_A_CPU_BUILD


def cuda_version_number() -> int:
    """As CUDA's own functions give it, such as 12080."""
    major, minor = cuda_version().split(".")[:2]
    return 1000 * int(major) + 10 * int(minor)
