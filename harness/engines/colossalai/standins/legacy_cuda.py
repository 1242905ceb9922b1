"""The parts of `torch.cuda` that ColossalAI's legacy ZeRO calls past its accelerator."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.standins import stand_in
from harness.engines.standins.streams import InOrderStream, do_nothing


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _drop_asserts(function: FunctionType) -> None:
    """Recompiles one function from its own source, as `python -O` would."""
    path = inspect.getfile(function)
    module = compile(Path(path).read_text(), path, "exec", dont_inherit=True, optimize=1)
    wanted = (function.__name__, function.__code__.co_firstlineno)
    (function.__code__,) = (
        code for code in _nested_code(module) if (code.co_name, code.co_firstlineno) == wanted
    )


def _reduce_scatter_flat(output: Tensor, stacked: Tensor, **kwargs: Any) -> Any:
    """NCCL reads a (world, n) input as one flat buffer, where gloo refuses the shape."""
    return dist.reduce_scatter_tensor(output, stacked.flatten(), **kwargs)


@stand_in("torch.cuda and the device asserts of ColossalAI's legacy ZeRO")
def install() -> None:
    from colossalai.legacy.zero.gemini.tensor_placement_policy import CUDATensorPlacementPolicy
    from colossalai.legacy.zero.init_ctx.init_context import ZeroContextConfig
    from colossalai.legacy.zero.sharded_model.zero_hook import ZeroHook

    cuda = {
        "current_device": lambda: torch.device("cpu"),
        "Stream": InOrderStream,
        "current_stream": InOrderStream,
        "stream": contextlib.nullcontext,
        "synchronize": do_nothing,
        "get_rng_state": do_nothing,
        "set_rng_state": do_nothing,
        "reset_peak_memory_stats": do_nothing,
        "max_memory_allocated": lambda: 0,
    }
    vars(torch.cuda).update(cuda)
    vars(dist).update(_reduce_scatter_base=_reduce_scatter_flat)
    torch.Tensor.cuda = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
    for insists_on_cuda in (
        ZeroHook.pre_fwd_exec,
        ZeroHook.pre_bwd_exec,
        ZeroContextConfig.__post_init__,
        CUDATensorPlacementPolicy.__init__,
    ):
        _drop_asserts(insists_on_cuda)
