"""Where a watched process stands, and what it runs on."""

import os
import sys
import traceback
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

_LIBRARIES = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "trl",
    "deepspeed",
    "colossalai",
    "lightning",
    "pytorch_lightning",
)
_TRAINERS = {
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning-trainer",
}


def rank() -> int:
    """The launcher's word counts if no process group was ever made."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)


def world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE") or 1)


def script() -> str:
    """The name of its file, or of its module."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec.name.removesuffix(".__main__") if spec else os.path.basename(sys.argv[0])


def versions(objects: Iterable[object]) -> dict[str, str]:
    """Of the libraries that these objects are from, or that are on the stack, and of no others."""
    modules = {base.__module__ for kind in set(map(type, objects)) for base in kind.__mro__}
    modules |= {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
    used = {"torch", *(module.partition(".")[0] for module in modules)}
    libraries = (name for name in _LIBRARIES if name in used and name in sys.modules)
    return {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in libraries}


def trainer() -> str:
    """The ledger's name for the trainer whose loop is on the stack, if any is."""
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    return next((name for module, name in _TRAINERS.items() if module in callers), "")


def uses_tf32(roots: list[nn.Module]) -> bool:
    """On a real GPU, convolutions do unless they are told not to."""
    if "harness.emulated.device" in sys.modules or not torch.cuda.is_initialized():
        return False
    modules = [module for root in roots for module in root.modules()]
    has_convolutions = any(isinstance(module, nn.modules.conv._ConvNd) for module in modules)
    has_rnns = any(isinstance(module, nn.RNNBase) for module in modules)
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9
        return matmul.allow_tf32 or (cudnn.allow_tf32 and (has_convolutions or has_rnns))
    # The older switches set these too, and raise when they are read after these were set.
    used = [(matmul, True), (cudnn.conv, has_convolutions), (cudnn.rnn, has_rnns)]  # type: ignore[attr-defined]
    return any(is_used and kernels.fp32_precision == "tf32" for kernels, is_used in used)
