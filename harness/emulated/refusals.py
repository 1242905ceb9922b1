"""The error for what emulated GPUs cannot run. pytest turns it into a skip with this reason."""

from harness.emulated import NO_KERNEL
from harness.emulated.library import caller

_ELSEWHERE = "Choose the library's plain PyTorch path, or run this on a real GPU"


def cannot_run(kernel: str, advice: str = _ELSEWHERE) -> NotImplementedError:
    """`kernel` is one word, such as an operator's name. `advice` says what the user can do."""
    return NotImplementedError(f"{kernel} {NO_KERNEL}. It was called at {caller()}. {advice}.")
