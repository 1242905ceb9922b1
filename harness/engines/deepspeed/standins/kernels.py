"""Importing this has DeepSpeed's builders say that a kernel needs a real GPU, before they try."""

from typing import Any

from deepspeed.ops.op_builder.builder import OpBuilder

from harness.emulated import NO_KERNEL, races

_load = OpBuilder.load


def _needs_gpu(builder: Any) -> bool:
    return any(source.endswith(".cu") for source in builder.sources())


def _load_unless_cuda(builder: Any, *args: Any, **kwargs: Any) -> Any:
    if _needs_gpu(builder):
        raise NotImplementedError(f"{builder.name} {NO_KERNEL}")
    return races.watch_kernels(_load(builder, *args, **kwargs))


def _rule_out_cuda(builder_class: Any) -> None:
    """Importing DeepSpeed asks every builder, and a CUDA kernel's would go on to ask nvcc."""
    is_compatible = builder_class.is_compatible

    def is_compatible_unless_cuda(builder: Any, *args: Any, **kwargs: Any) -> bool:
        return not _needs_gpu(builder) and is_compatible(builder, *args, **kwargs)

    builder_class.is_compatible = is_compatible_unless_cuda


OpBuilder.load = _load_unless_cuda
# The kernels' builders are defined after this, and each has an `is_compatible` of its own.
OpBuilder.__init_subclass__ = classmethod(_rule_out_cuda)
