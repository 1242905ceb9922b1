"""What it takes to compile a CUDA kernel against the installed torch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Tool(NamedTuple):
    name: str
    state: str  # where it is, or how to get it
    is_usable: bool


def search_path() -> str:
    """pip puts ninja beside Python, which is on PATH only in an activated environment."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])


def cuda_tools() -> list[Tool]:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    ninja = shutil.which("ninja", path=search_path())
    return [
        _nvcc(CUDA_HOME, torch.version.cuda),
        Tool("ninja", ninja or "missing: pip install ninja", bool(ninja)),
    ]


def _nvcc(home: str | None, wanted: str | None) -> Tool:
    if wanted is None:
        return Tool("nvcc", "of no use, as this torch is built without CUDA", False)
    remedy = f"install the CUDA toolkit {wanted}, and set CUDA_HOME to it"
    program = Path(home or "", "bin", "nvcc")
    if not home or not shutil.which(program):
        return Tool("nvcc", f"missing: {remedy}", False)
    said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    release = found[1] if (found := re.search(r"release (\d+\.\d+)", said)) else "unknown"
    if release.partition(".")[0] != wanted.partition(".")[0]:
        return Tool("nvcc", f"{program} is CUDA {release}, unlike torch's: {remedy}", False)
    return Tool("nvcc", f"{program}, CUDA {release}, which fits torch's {wanted}", True)
