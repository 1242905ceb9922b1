"""Which backend and devices the settings mean on this machine."""

import os
from collections import Counter

from harness import emulated
from harness.building import BuildError
from harness.ranks.config import BACKENDS, settings
from harness.ranks.errors import BackendUnavailable, NotEnoughDevices
from harness.ranks.gpus import find_gpus

ON_THE_CPU = "--dist-backend=gloo runs on the CPU (for `shardcheck check`: --backend gloo)"
EMULATED_GPUS = "emulated GPUs (no GPU was used)"


def gpu_names() -> tuple[str, ...]:
    """The GPUs that ranks get."""
    if settings.backend == "emulated":
        return (emulated.gpu.NAME,) * emulated.DEVICES
    return () if settings.backend == "gloo" else tuple(find_gpus().usable.values())


def leasable_devices(backend: str) -> dict[str, str]:
    """How CUDA_VISIBLE_DEVICES names each of the user's GPUs, by what all processes call it."""
    if stated := os.environ.get("SHARDCHECK_DEVICES"):
        return {name.strip(): name.strip() for name in stated.split(",") if name.strip()}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = find_gpus().usable if backend == "nccl" else {}
    names = visible.split(",") if visible else map(str, range(len(gpus)))
    # CUDA stops reading the variable at a name that it does not know.
    return {uuid: name.strip() for uuid, name in zip(gpus, names, strict=False)}


def device_variables(backend: str, ranks: int = 1) -> dict[str, str]:
    """What gives a new process the backend's devices, and no others."""
    if backend == "emulated":
        return emulated.variables(max(ranks, emulated.DEVICES))
    # An engine that sees a GPU takes it, whichever backend its ranks talk over.
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {}
    return {emulated.SWITCH: "", **hidden}


def resolve_backend(world_size: int = 1) -> str:
    """The backend that ``settings`` means on this machine. Ranks share GPUs if they must."""
    if settings.backend == "emulated":
        try:
            emulated.build()
        except BuildError as error:
            raise BackendUnavailable(str(error)) from None
    gpus = len(gpu_names())
    if not gpus and settings.backend != "gloo" and (problem := find_gpus().problem):
        # Falling back to the CPU would pass a GPU job that tested no GPU.
        raise BackendUnavailable(f"{problem}. {ON_THE_CPU}")
    return choose_backend(settings.backend, min(world_size, gpus), gpus)


def choose_backend(wanted: str, world_size: int, gpus: int) -> str:
    if wanted not in BACKENDS:
        raise ValueError(f"unknown backend {wanted!r}; choose from {', '.join(BACKENDS)}")
    if wanted == "gloo" or (wanted == "auto" and not gpus):
        return "gloo"
    if not gpus:
        raise BackendUnavailable("the nccl backend needs a GPU, and torch sees none")
    if gpus < world_size:
        raise NotEnoughDevices(f"NCCL needs {world_size} GPUs, one a rank, and there are {gpus}")
    return "emulated" if wanted == "emulated" else "nccl"


def describe_devices() -> str:
    """One line on where ranks run, such as ``nccl on 2 x NVIDIA H100, one GPU a rank``."""
    if (backend := resolve_backend()) != "nccl":
        return EMULATED_GPUS if backend == "emulated" else "gloo on CPU (no GPU was used)"
    cards = ", ".join(f"{count} x {name}" for name, count in Counter(gpu_names()).items())
    return f"nccl on {cards}, one GPU a rank"


def stand_ins_title(backend: str) -> str:
    """On GPUs, real or emulated, only kernels are stood in for."""
    return "CPU stand-ins" if backend == "gloo" else "stand-ins"
