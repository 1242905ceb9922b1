"""Importing this has DeepSpeed's builders say that a kernel needs a real GPU, before they try."""

from typing import Any

from deepspeed.ops.op_builder.builder import OpBuilder

from harness.emulated import NO_KERNEL, races

_load = OpBuilder.load


def _load_unless_cuda(builder: Any, *args: Any, **kwargs: Any) -> Any:
    if any(source.endswith(".cu") for source in builder.sources()):
        raise NotImplementedError(f"{builder.name} {NO_KERNEL}")
    return races.watch_kernels(_load(builder, *args, **kwargs))


OpBuilder.load = _load_unless_cuda
