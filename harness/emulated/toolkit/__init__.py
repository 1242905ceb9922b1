"""The `CUDA_HOME` of emulated GPUs. Its nvcc and nvidia-smi answer questions and compile nothing.

It comes before a real toolkit, so that libraries get the same answers on every machine.
"""

import os
import sys
from pathlib import Path

HOME = Path(__file__).parent
#: The Python that the scripts in bin/ run programs.py with.
PYTHON = "SHARDCHECK_TOOLKIT_PYTHON"


def variables() -> dict[str, str]:
    programs = str(HOME / "bin")
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    if programs not in folders:
        folders.insert(0, programs)
    return {"CUDA_HOME": str(HOME), "PATH": os.pathsep.join(folders), PYTHON: sys.executable}
