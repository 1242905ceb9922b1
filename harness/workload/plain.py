"""The references need a model as it is before any engine or compiler has taken it."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from harness.judge.verdict import CannotJudge

_WRAPPERS = re.compile(
    "DistributedDataParallel|FullyShardedDataParallel|DeepSpeedEngine|FSDPModule"
)
SHARDS_ITSELF = (
    "the model shards itself or talks to other ranks, and the references need it whole: return it "
    "unsharded, or judge your own script with `shardcheck compare`"
)


def uncompiled(model: nn.Module) -> tuple[nn.Module, str]:
    """Also what was compiled, as a case's `compile` names it."""
    root, found = nn.Sequential(model), "off"
    waiting: list[nn.Module] = [root]
    for module in waiting:  # which grows on the way
        for name, child in list(module._modules.items()):
            if child is not None and ("_orig_mod" in child._modules or child._compiled_call_impl):
                module._modules[name] = child._modules.get("_orig_mod", child)
                child._compiled_call_impl = None
                found = "model" if module is root or found == "model" else "blocks"
        waiting += module.children()
    return root[0], found


def require_plain(model: nn.Module) -> None:
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(_WRAPPERS.fullmatch, kinds)) or any(
        hasattr(tensor, "device_mesh") or hasattr(tensor, "ds_id") for tensor in tensors
    ):
        raise CannotJudge(SHARDS_ITSELF)
    if any(not nn.parameter.is_lazy(tensor) and tensor.is_meta for tensor in tensors):
        raise CannotJudge(
            "the model is built on the meta device, and so has no weights: build it on the CPU, "
            "and give --init lazy to have the engine make its shards"
        )


@contextlib.contextmanager
def without_collectives() -> Iterator[None]:
    """A model that runs one inside would be another model on each rank."""

    def count() -> int:
        groups: Any = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
        return sum(group._get_sequence_number_for_group() for group in groups)

    before = count()
    yield
    if count() != before:
        raise CannotJudge(SHARDS_ITSELF)
