"""Hides from torch.compile the Python that stands in for torch's compiled code."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """torch.compile leaves it and its callees alone, as it must CUDA's compiled code.

    `torch.compiler.disable` would import all of Dynamo, and keep the caller's tensors alive.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # an older torch only breaks its graph
        return function
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
