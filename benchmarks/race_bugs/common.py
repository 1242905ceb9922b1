"""What the scripts share: a small network, and ways to get at a release's code."""

import importlib
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 32
STEPS = 3


def join_ranks() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")


def network() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(6)]
    return nn.Sequential(*blocks).cuda()


def loss_of(model: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    return model(torch.randn(16, WIDTH, device="cuda")).square().mean()


def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def rewrite(function: Callable, old: str, new: str) -> None:
    """Applies or undoes a fix in this process. The function keeps its file and line numbers."""
    function = inspect.unwrap(function)
    code = function.__code__
    lines, first = inspect.getsourcelines(function)
    body = "".join(lines)
    if old not in body:
        raise LookupError(f"this release's {code.co_name} has no {old!r}")
    whole = Path(code.co_filename).read_text("utf-8").splitlines(keepends=True)
    whole[first - 1 : first - 1 + len(lines)] = [body.replace(old, new)]
    pending = [compile("".join(whole), code.co_filename, "exec")]
    while (found := pending.pop()).co_firstlineno != first or found.co_name != code.co_name:
        pending += filter(inspect.iscode, found.co_consts)
    function.__code__ = found


def import_alone(name: str, unused: Sequence[str] = ()) -> types.ModuleType:
    """One module, unchanged, without its packages' `__init__` and the libraries that they need.

    `unused` are modules that it imports, and that play no part in the race.
    """
    sys.modules.update({module: mock.MagicMock() for module in unused})
    parts = name.split(".")
    for length in range(1, len(parts)):
        package = ".".join(parts[:length])
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)
