"""On emulated GPUs, bitsandbytes runs its own kernels for the CPU and in plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

from harness.emulated import stand_ins

_Kernel = Callable[..., Any]


def hide_gpu(cuda_specs: Any) -> None:
    """It then loads its compiled library for the CPU. The one for CUDA needs a driver."""
    cuda_specs.get_cuda_specs = lambda: None


def skip_cuda(operators: Any) -> None:
    """An operator without a CUDA kernel gets the one for any device, or else the CPU's."""
    register = operators.register_kernel

    def register_unless_cuda(operator: str, device: str) -> Callable[[_Kernel], _Kernel]:
        def decorate(kernel: _Kernel) -> _Kernel:
            if device != "cuda":
                register(operator, device)(_noted(kernel))
            return kernel

        return decorate

    operators.register_kernel = register_unless_cuda


def _noted(kernel: _Kernel) -> _Kernel:
    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        stand_ins.note("bitsandbytes' CUDA kernels, by its CPU and PyTorch ones")
        return kernel(*args, **kwargs)

    return run
