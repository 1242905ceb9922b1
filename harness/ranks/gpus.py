"""Which GPUs there are, found without touching CUDA in this process."""

import functools
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness import emulated

# Of NVIDIA, ROCm and NVIDIA under WSL.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/usr/lib/wsl/lib/libcuda.so.1")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_LIST_GPUS = """
import json, torch
try:
    if not (torch.version.cuda or torch.version.hip):
        raise RuntimeError("it is built without CUDA: install a CUDA build")
    torch.cuda.init()
    if not torch.distributed.is_nccl_available():
        raise RuntimeError("it is built without NCCL: install a build that has it")
    gpus = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    least = min((gpu.total_memory for gpu in gpus), default=0)
    print(json.dumps([{str(gpu.uuid): gpu.name for gpu in gpus}, "", least]))
except Exception as error:
    print(json.dumps([{}, f"torch {torch.__version__} cannot use it: {error}", 0]))
"""


class Gpus(NamedTuple):
    usable: dict[str, str]  # the names of those that NCCL can use, by UUID
    problem: str = ""  # why none is usable, though the machine has one
    memory: int = 0  # bytes, of the smallest


def find_gpus() -> Gpus:
    return _find_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _find_gpus(visible_devices: str | None) -> Gpus:
    # Without a sign of one there is no need to pay for an import of torch.
    if visible_devices in ("", "-1") or not (sign := _sign_of_a_gpu()):
        return Gpus({})
    listing = subprocess.run(
        [sys.executable, "-c", _LIST_GPUS],
        env=os.environ | {emulated.SWITCH: ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    usable, cause = {}, f"torch failed as it looked for it:\n{listing.stderr[-4000:]}"
    if not listing.returncode:
        usable, cause, memory = json.loads(listing.stdout.splitlines()[-1])
    if usable:
        return Gpus(usable, memory=memory)
    cause = cause.strip().removesuffix(".") or "torch sees none"
    narrowed = f" (CUDA_VISIBLE_DEVICES is {visible_devices})" if visible_devices else ""
    return Gpus({}, f"this machine has a GPU ({sign}), but {cause}{narrowed}")


def _sign_of_a_gpu() -> str | None:
    if file := next(filter(os.path.exists, _DRIVER_FILES), None):
        return f"there is {file}"
    for card in _PCI_DEVICES.glob("*"):  # also where its driver did not load
        with suppress(OSError):
            vendor, kind = ((card / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return f"an NVIDIA card at {card.name}"
    if tool := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            real = os.environ | {emulated.SWITCH: ""}  # emulated GPUs have an nvidia-smi too
            if subprocess.check_output([tool, "-L"], env=real, timeout=60).startswith(b"GPU "):
                return "nvidia-smi lists one"
    return None
