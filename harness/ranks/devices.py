"""Which GPUs there are, found without touching CUDA in this process."""

import functools
import json
import os
import subprocess
import sys
from collections import Counter

from harness.ranks.config import BACKENDS, settings
from harness.ranks.errors import NotEnoughDevices, RanksError

# NVIDIA, ROCm and WSL. Without any of them there is no need to pay for an import of torch.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_LIST_GPUS = """
import json, torch
usable = torch.cuda.is_available() and torch.distributed.is_nccl_available()
count = torch.cuda.device_count() if usable else 0
gpus = map(torch.cuda.get_device_properties, range(count))
print(json.dumps([[gpu.name, str(gpu.uuid)] for gpu in gpus]))
"""


def gpu_names() -> tuple[str, ...]:
    """The visible GPUs that NCCL can use."""
    return tuple(name for name, _ in _list_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")))


def leasable_devices(backend: str) -> dict[str, str]:
    """How CUDA_VISIBLE_DEVICES names each of the user's GPUs, by what all processes call it."""
    if stated := os.environ.get("SHARDCHECK_DEVICES"):
        return {name.strip(): name.strip() for name in stated.split(",") if name.strip()}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = _list_gpus(visible) if backend == "nccl" else ()
    names = visible.split(",") if visible else map(str, range(len(gpus)))
    # CUDA stops reading the variable at a name that it does not know.
    return {uuid: name.strip() for (_, uuid), name in zip(gpus, names, strict=False)}


@functools.cache
def _list_gpus(visible_devices: str | None) -> tuple[tuple[str, str], ...]:
    if visible_devices == "" or not any(map(os.path.exists, _DRIVER_FILES)):
        return ()
    listing = subprocess.run(
        [sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True, timeout=300
    )
    if listing.returncode:
        # Falling back to the CPU here would pass a GPU job that tested no GPU.
        raise RanksError(f"could not list the GPUs:\n{listing.stderr}")
    return tuple(map(tuple, json.loads(listing.stdout.splitlines()[-1])))


def resolve_backend(world_size: int = 1) -> str:
    """The backend that ``settings`` means on this machine. Ranks share GPUs if they must."""
    gpus = 0 if settings.backend == "gloo" else len(gpu_names())
    return choose_backend(settings.backend, min(world_size, gpus), gpus)


def choose_backend(wanted: str, world_size: int, gpus: int) -> str:
    if wanted not in BACKENDS:
        raise ValueError(f"unknown backend {wanted!r}; choose from {', '.join(BACKENDS)}")
    if wanted == "gloo" or (wanted == "auto" and not gpus):
        return "gloo"
    if not gpus:
        raise RanksError("the nccl backend needs a GPU, and torch sees none")
    if gpus < world_size:
        raise NotEnoughDevices(f"NCCL needs {world_size} GPUs, one a rank, and there are {gpus}")
    return "nccl"


def describe_devices() -> str:
    """One line on where ranks run, such as ``nccl on 2 x NVIDIA H100, one GPU a rank``."""
    if resolve_backend() == "gloo":
        return "gloo on CPU (no GPU was used)"
    cards = ", ".join(f"{count} x {name}" for name, count in Counter(gpu_names()).items())
    return f"nccl on {cards}, one GPU a rank"
