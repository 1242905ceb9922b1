"""Has DeepSpeed's op builders give what emulated GPUs can run, and rule out the rest at once.

Its fused optimizers have stand-ins, its CPU optimizers come from our cache, and it builds its other
host code by itself.
"""

from typing import Any

from harness.emulated import races, stand_ins
from harness.emulated.refusals import cannot_run
from harness.engines.deepspeed.standins import cpu_kernels, fused_kernels

# These have only C++ sources, which link against CUDA's libraries.
_LINKED_TO_CUDA = ("dc", "gds")
_ADVICE = "Turn off the DeepSpeed feature that needs it, or run this on a real GPU"


def _is_for_cuda(builder: Any) -> bool:
    if builder.name in _LINKED_TO_CUDA:
        return True
    return any(source.endswith(".cu") for source in builder.sources())


def _answer_for_cuda(builder_class: Any) -> None:
    """DeepSpeed's tests skip by this answer, and older releases ask as they are imported."""
    is_compatible = builder_class.is_compatible

    def is_compatible_here(builder: Any, *args: Any, **kwargs: Any) -> bool:
        if _is_for_cuda(builder):
            return builder.name in fused_kernels.MODULES
        return is_compatible(builder, *args, **kwargs)

    builder_class.is_compatible = is_compatible_here


def install(builders: Any) -> None:
    """`builders` is op_builder/builder.py, which a checkout imports under a second name too."""
    if not hasattr(builders, "CUDAOpBuilder"):  # another library's `op_builder`
        return
    load = builders.OpBuilder.load

    def load_what_runs(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_for_cuda(builder):
            if builder.name not in fused_kernels.MODULES:
                raise cannot_run(builder.name, _ADVICE)
            optimizer, module = fused_kernels.MODULES[builder.name]
            stand_ins.note(f"DeepSpeed's fused CUDA {optimizer} kernel, by torch's ops")
            return module
        if builder.name in cpu_kernels.SOURCES:
            stand_ins.note(cpu_kernels.LOADER)
            return cpu_kernels.kernel(builder.name)
        return races.watch_kernels(load(builder, *args, **kwargs))

    builders.OpBuilder.load = load_what_runs
    # The kernels' builders are defined after this, and each has an `is_compatible` of its own.
    builders.OpBuilder.__init_subclass__ = classmethod(_answer_for_cuda)
    if hasattr(builders, "TorchCPUOpBuilder"):
        # Older releases link their host code, such as async I/O, to CUDA wherever they see a GPU.
        always = property(lambda builder: True, lambda builder, value: None)
        builders.TorchCPUOpBuilder.build_for_cpu = always
