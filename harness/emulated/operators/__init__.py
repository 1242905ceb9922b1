"""The operators that torch has only for CUDA, or whose CUDA kernel takes more than the CPU's.

Most are kernels in Python, which compute on the host: `kernels.py` says how to add one.
`unserved.py` lists those that cannot run. Importing this package defines the kernels, and must come
before the device is switched on.
"""

from harness.emulated.operators import (
    attention_choice,
    attention_ops,
    composites,
    matmuls,
    norms,
    unserved,
)

__all__ = ["attention_ops", "install", "matmuls", "norms", "unserved"]


def install() -> None:
    attention_choice.install()
    composites.install()
