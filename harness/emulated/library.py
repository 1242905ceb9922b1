"""The compiled part of the emulated GPUs. Importing this loads it, and needs torch."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

import torch

from harness.emulated import build

#: Its plain functions, and those that take tensors. native/device.cpp defines both.
native: Any = ctypes.CDLL(str(build()))
ops: Any = torch.ops.emulated

# A place is the innermost frame that does more than pass a call on. The first rule that fits a
# frame's "path:function" decides whether it is passed over.
_TORCH, _HARNESS = Path(torch.__file__).parent, Path(__file__).parents[1]
_FRAME_RULES = {
    ":<listcomp>": True,  # which newer Pythons count as part of their function
    ":<dictcomp>": True,
    ":<genexpr>": True,
    ":__torch_function__": True,
    ":__torch_dispatch__": True,
    "/typing_extensions.py:": True,
    f"{_TORCH}/distributed/distributed_c10d.py": True,
    f"{_TORCH}/distributed/c10d_logger.py": True,
    f"{_TORCH}/distributed/_functional_collectives": True,
    f"{_TORCH}/distributed/tensor/": True,
    f"{_TORCH}/distributed/": False,
    f"{_TORCH}/nn/parallel/": False,
    f"{_TORCH}/amp/grad_scaler.py": False,
    f"{_TORCH}/testing/_internal/distributed/": False,  # which holds whole tests
    f"{_TORCH}/": True,
    f"{_HARNESS}/emulated/": True,
    f"{_HARNESS}/scripts/": True,
    f"{_HARNESS}/training/unwritten_memory.py": True,
    "/standins/": True,
    "/standins.py": True,
    "/deepspeed/comm/": True,
    "/deepspeed/utils/nvtx.py": True,
    "/triton/runtime/": True,
    "/triton/language/": True,
    "/contextlib.py": True,
    "<frozen ": True,
}


class Place(ctypes.Structure):
    """As in native/places.h."""

    _fields_ = (
        ("path", ctypes.c_char_p),
        ("function", ctypes.c_char_p),
        ("line", ctypes.c_int),
        ("in_backward", ctypes.c_bool),
    )

    @property
    def file(self) -> str:
        return short_path(os.fsdecode(self.path))

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@functools.cache
def short_path(file: str) -> str:
    """A library's path from its package on, and any other from the current folder."""
    path = Path(os.path.abspath(file))
    roots = [root for root in map(Path, sys.path) if path.is_relative_to(root)]
    if "site-packages" not in path.parts and path.is_relative_to(Path.cwd()):
        roots = [Path.cwd()]
    return min((str(path.relative_to(root)) for root in roots), key=len, default=str(path))


def caller() -> Place:
    place = Place()
    native.caller(ctypes.byref(place))
    return place


native.watches.restype = native.watch_thread.restype = native.watch_process.restype = ctypes.c_bool
native.origin_of_stream.restype = ctypes.POINTER(Place)
native.end_task.argtypes = [ctypes.c_int64]
for _part, _is_passed_over in _FRAME_RULES.items():
    native.add_frame_rule(os.fsencode(_part), _is_passed_over)
