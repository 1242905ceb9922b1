"""Describes a live optimizer, so that its step can be replayed."""

import contextlib
import io
import numbers
import sys
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.layouts import is_instance
from harness.events.records import Optimizer
from harness.events.tensors import Keep, TensorStore
from harness.judge.slices import local

# Compiled kernels for what torch's Adam or AdamW does, by the module that exports each.
_COMPILED_ADAMS = {
    "deepspeed.ops.adam": ("FusedAdam", "DeepSpeedCPUAdam"),
    "colossalai.nn.optimizer": ("FusedAdam", "CPUAdam", "HybridAdam"),
    "apex.optimizers": ("FusedAdam",),
    "transformer_engine.pytorch.optimizers": ("FusedAdam",),
}
_ADAMW_SWITCHES = ("adam_w_mode", "adamw_mode")
# The replay gives a rebuilt optimizer its own of these, or does without.
_NOT_PICKLED = ("state", "param_groups", "step", "grad_scale", "found_inf")
_NOT_PLAIN = object()


def tensors_of(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def is_zero_redundancy(optimizer: Any) -> bool:
    return is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def only_wraps(optimizer: Any) -> bool:
    """Whether it leaves the stepping to other optimizers, as a container or a Lookahead does."""
    if is_zero_redundancy(optimizer):
        return False
    for value in vars(optimizer).values():
        if isinstance(value, dict):
            value = list(value.values())
        members = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(m, torch.optim.Optimizer) and m is not optimizer for m in members):
            return True
    return False


def collectives_so_far() -> int:
    """A number that grows with each collective that this process calls, in any group."""
    groups: Any = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    count = 0
    for group in groups:
        with contextlib.suppress(RuntimeError):  # its backend does not count
            count += group._get_sequence_number_for_group()
    if emulated_tasks := sys.modules.get("harness.emulated.tasks"):
        count += sum(issued.total() for issued in emulated_tasks.issued_by_group.values())
    return count


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group's settings that are plain data."""
    keys = (key for key in group if isinstance(key, str) and not key.startswith("param"))
    settings = {key: _plain(group[key]) for key in keys}
    return {key: value for key, value in settings.items() if value is not _NOT_PLAIN}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _plain(local(value).item()) if value.numel() == 1 else _NOT_PLAIN
    if isinstance(value, list | tuple):
        items = tuple(map(_plain, value))
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    if value is None or type(value) in (bool, str, torch.dtype):
        return value
    return plain_number(value) if isinstance(value, numbers.Real) else _NOT_PLAIN


def plain_number(value: Any) -> bool | int | float:
    """An event can hold neither a NumPy scalar nor an integer of over 64 bits."""
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**63:
        return value if isinstance(value, bool) else int(value)
    return float(value)


def torch_class_of(optimizer: Any) -> str | None:
    """The name of the class in torch.optim that it must behave as, if there is one."""
    kind, group = type(optimizer), optimizer.param_groups[0]
    if kind is torch.optim.Adam and group.get("decoupled_weight_decay"):
        return "AdamW"
    if getattr(torch.optim, kind.__name__, None) is kind:
        return kind.__name__
    if _is_a_compiled_adam(optimizer) and group.get("bias_correction", True):
        is_adamw = any(getattr(optimizer, switch, False) for switch in _ADAMW_SWITCHES)
        return "AdamW" if is_adamw else "Adam"
    return None


def _is_a_compiled_adam(optimizer: Any) -> bool:
    """A subclass of the script's is not, since it may step otherwise."""
    library = type(optimizer).__module__.partition(".")[0]
    return any(
        module.startswith(f"{library}.") and is_instance(optimizer, module, name)
        for module, names in _COMPILED_ADAMS.items()
        for name in names
    )


def describe(
    optimizer: Any, number: int, names: Mapping[int, str], store: TensorStore
) -> Optimizer:
    """`names` are those of the whole parameters, by their ids."""
    name = type(optimizer).__name__
    device = next((tensor.device.type for tensor in tensors_of(optimizer)), "cpu")
    if torch_class := torch_class_of(optimizer):
        return Optimizer(number, name, device, torch_class)
    attributes = {
        key: type(value)() if key.startswith("_optimizer_") else value  # without torch's hooks
        for key, value in vars(optimizer).items()
        if key not in _NOT_PICKLED
    }
    file = io.BytesIO()
    try:
        _Pickler(file, names).dump((type(optimizer), attributes))
    except Exception:  # it holds a process group, a file or the like
        return Optimizer(number, name, device)
    pickled = store.add(
        torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), Keep.VALUES
    )
    group = optimizer.param_groups[0]
    tensor_settings = tuple(key for key in settings_of(group) if isinstance(group[key], Tensor))
    return Optimizer(number, name, device, pickled=pickled, tensor_settings=tensor_settings)


class _Pickler(cloudpickle.Pickler):
    """Takes a class of the script's own along, without what torch has put around its methods."""

    def __init__(self, file: io.BytesIO, names: Mapping[int, str]) -> None:
        super().__init__(file)
        self._names = names

    def persistent_id(self, value: object) -> str | None:
        return self._names.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        attributes = vars(value) if isinstance(value, types.FunctionType) else {}
        is_torchs_wrapper = attributes.keys() & {"hooked", "_torchdynamo_orig_callable"}
        if is_torchs_wrapper and "__wrapped__" in attributes:
            return next, (iter([attributes["__wrapped__"]]),)  # unpickles as the inner function
        return super().reducer_override(value)
