"""torch.compile, as a case asks for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from harness.case import Case
from harness.engines import wrap_units


def bucket_megabytes(case: Case, size: int) -> float:
    """For DDP, from bytes. torch.compile refuses buckets below DDP's first, which has 1 MiB."""
    return max(size / 2**20, 0 if case.compile == "off" else 1)


def prepare(model: nn.Module, around: str) -> None:
    """Compiles the blocks. The whole model is the driver's to compile, once it is wrapped."""
    for module in wrap_units.blocks(model) if around == "blocks" else [model]:
        if type(module).__module__.startswith("torch."):  # at whose code no tracing begins
            module.forward = functools.partial(_called, module.forward)
        if around == "blocks":
            module.compile()


def _called(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def start_afresh() -> None:
    """After a few recompilations of one function, torch would go on without compiling it."""
    torch._dynamo.reset_code_caches()
    torch._dynamo.utils.counters.clear()


def has_compiled() -> bool:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
