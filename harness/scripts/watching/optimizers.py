"""Describes a live optimizer, so that it can be replayed elsewhere on whole tensors."""

import io
import numbers
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from harness.engines.layouts import is_instance
from harness.engines.reader import local
from harness.scripts.records import Optimizer

_COMPILED_ADAMS = ("FusedAdam", "DeepSpeedCPUAdam", "CPUAdam", "HybridAdam")
_MODES = ("adam_w_mode", "adamw_mode")
_NOT_ITS_OWN = ("state", "param_groups", "step", "grad_scale", "found_inf")


def only_wraps(optimizer: Any) -> bool:
    """Whether it leaves the stepping to other optimizers, as a container or a Lookahead does."""
    if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return False
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value
        inner = items if isinstance(value, dict | list | tuple) else [value]
        if any(isinstance(each, torch.optim.Optimizer) and each is not optimizer for each in inner):
            return True
    return False


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: _plain(value) for key, value in group.items() if "param" not in key[:5]}
    return {key: value for key, value in settings.items() if value is not NotImplemented}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return local(value).item() if value.numel() == 1 else NotImplemented
    if isinstance(value, list | tuple):
        items = tuple(map(_plain, value))
        return NotImplemented if any(item is NotImplemented for item in items) else items
    if value is None or type(value) in (bool, int, str, torch.dtype):
        return value
    return float(value) if isinstance(value, numbers.Real) else NotImplemented


def described(optimizer: Any, number: int, names: Mapping[int, str]) -> Optimizer:
    """`names` are those of the whole parameters, by their ids."""
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    facts = number, type(optimizer).__name__, next((t.device.type for t in tensors), "cpu")
    if stock := _stock_class(optimizer):
        return Optimizer(*facts, stock)
    attributes = {
        key: type(value)() if key.startswith("_optimizer_") else value  # torch's hooks
        for key, value in vars(optimizer).items()
        if key not in _NOT_ITS_OWN
    }
    file = io.BytesIO()
    try:
        _Pickler(file, names).dump((type(optimizer), attributes))
    except Exception:  # it holds a process group, a file or the like
        return Optimizer(*facts, None)
    group = optimizer.param_groups[0]
    tensor_settings = tuple(key for key in settings_of(group) if isinstance(group[key], Tensor))
    return Optimizer(*facts, None, file.getvalue(), tensor_settings)


def _stock_class(optimizer: Any) -> str | None:
    kind, group = type(optimizer), optimizer.param_groups[0]
    if kind is torch.optim.Adam and group.get("decoupled_weight_decay"):
        return "AdamW"
    if getattr(torch.optim, kind.__name__, None) is kind:
        return kind.__name__
    is_a_librarys = kind.__module__.startswith(("deepspeed.", "colossalai.", "apex."))
    if is_a_librarys and kind.__name__ in _COMPILED_ADAMS and group.get("bias_correction", True):
        return "AdamW" if any(getattr(optimizer, mode, False) for mode in _MODES) else "Adam"
    return None


class _Pickler(cloudpickle.Pickler):
    """Takes a class of the script's own along, without what torch has put around its methods."""

    def __init__(self, file: io.BytesIO, names: Mapping[int, str]) -> None:
        super().__init__(file)
        self._names = names

    def persistent_id(self, value: object) -> str | None:
        return self._names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        own = vars(value) if isinstance(value, types.FunctionType) else {}
        if "__wrapped__" in own and own.keys() & {"hooked", "_torchdynamo_orig_callable"}:
            return next, (iter([own["__wrapped__"]]),)
        return super().reducer_override(value)
