"""Emulated GPUs: torch's `cuda` device in host memory, and its `nccl` backend over gloo.

A Python that starts with `variables()` in its environment has them from its `import torch` on, and
so have the processes that it starts. Importing this package does not import torch.
"""

import functools
import sys
from pathlib import Path

from harness.building import built, compile_against_torch
from harness.emulated import toolkit
from harness.emulated.gpu import DEVICES
from harness.startup import python_path
from harness.startup.imports import EMULATED as SWITCH
from harness.startup.imports import switch_on

__all__ = [
    "DEVICES",
    "NO_KERNEL",
    "SWITCH",
    "build",
    "has_aborted_a_group",
    "is_on",
    "switch_on",
    "variables",
]

#: In the error of an op that only CUDA has. refusals.py words the rest.
NO_KERNEL = "is a compiled CUDA kernel, which emulated GPUs cannot run"

_TITLE = "the emulated GPUs"
_NEEDS = "g++ 11 or later, and a recent torch (2.11 is known to do: pip install --upgrade torch)"
_NATIVE = Path(__file__).with_name("native")


@functools.cache
def build() -> Path:
    """Raises `BuildError` where that is not possible."""

    def make(output: Path) -> None:
        flags = ["-O2", "-DNDEBUG"]  # as torch is built, or its headers describe other structs
        compile_against_torch(_TITLE, _NATIVE / "device.cpp", output, flags, _NEEDS)

    sources = [file.read_bytes() for file in sorted(_NATIVE.iterdir())]
    return built("emulated_gpus", _TITLE, sources, make)


def variables(devices: int = DEVICES) -> dict[str, str]:
    visible = ",".join(map(str, range(devices)))
    return {
        SWITCH: "1",
        "PYTHONPATH": python_path(),
        "CUDA_VISIBLE_DEVICES": visible,
        **toolkit.variables(),
    }


def is_on() -> bool:
    """Whether this process's torch has the emulated GPUs."""
    return f"{__name__}.device" in sys.modules


def has_aborted_a_group() -> bool:
    """Whether one of this process's groups has lost its connections, as after a deadlock."""
    return is_on() and sys.modules[f"{__name__}.tasks"].has_aborted
