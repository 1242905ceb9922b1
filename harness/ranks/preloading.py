"""Imports modules ahead of a fork, and says whether forking is still safe."""

import ctypes
import importlib
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress

from harness import emulated
from harness.ranks import source_modules
from harness.ranks.errors import PreloadFailed
from harness.ranks.rank_state import import_effects
from harness.ranks.source_modules import SourceModule

_DRIVER_THREAD = re.compile("cuda[0-9a-f]+")
_CUDA_ERROR_NO_DEVICE = 100  # as with an empty CUDA_VISIBLE_DEVICES


def import_all(modules: Iterable[str | SourceModule]) -> None:
    for module in modules:
        try:
            with import_effects.recording():
                if isinstance(module, str):
                    importlib.import_module(module)
                else:
                    source_modules.load(SourceModule(*module))  # JSON has made a list of it
        except (Exception, SystemExit):
            name = module if isinstance(module, str) else module[0]
            raise PreloadFailed(f"could not preload {name!r}:\n{traceback.format_exc()}") from None


def start_nvml() -> None:
    """Most libraries do, to count the GPUs. Forks can share what it opens."""
    with suppress(OSError, AttributeError):  # there is no driver
        ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2()


def fork_is_safe() -> bool:
    torch = None if emulated.is_on() else sys.modules.get("torch")  # which then has no driver
    if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
        return False
    # Only a child can tell that torch has called into the driver. The trial also makes thread
    # pools with a fork handler (OpenBLAS) stop, which leaves those that have none to be counted.
    child = os.fork()
    if child == 0:
        os._exit(bool(torch and torch.cuda._is_in_bad_fork()))
    # Looking for a GPU is such a call too, but costs ranks nothing where there is none.
    spoils_gpus = os.waitpid(child, 0)[1] != 0 and torch and torch.cuda.device_count() > 0
    threads = _native_threads()
    if spoils_gpus or not all(map(_DRIVER_THREAD.fullmatch, threads)):
        return False
    # NVIDIA's driver starts this thread for CUDA, but also for NVML, which does forks no harm.
    return not threads or _a_fork_can_start_cuda()


def _a_fork_can_start_cuda() -> bool:
    child = os.fork()
    if child == 0:
        try:
            os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0) not in (0, _CUDA_ERROR_NO_DEVICE))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _native_threads() -> list[str]:
    names = []
    with suppress(FileNotFoundError):
        for thread in os.listdir("/proc/self/task"):
            if int(thread) != os.getpid():
                with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
                    names.append(name.read().strip())
    # jemalloc (in pyarrow, for one) keeps its thread through a fork, and is built to.
    return [name for name in names if name != "jemalloc_bg_thd"]
