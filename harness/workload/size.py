"""How large a model may be, and building one without letting it fill the memory."""

import re
from pathlib import Path

import psutil
import torch
from torch import nn

from harness.workload.hugging_face import HuggingFaceModel
from harness.workload.model import Model
from harness.workload.out_of_memory import is_out_of_memory

# The probes hold two builds and a copy of the weights, or one build in float64.
PROBE_BYTES_AN_ELEMENT = 16
# (limit, use, where its reclaimable cache is counted) under cgroup v2 and v1.
_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


class TooLarge(Exception):
    def __init__(self, elements: int) -> None:
        super().__init__(elements)
        self.elements = elements

    def __str__(self) -> str:
        return f"its {self.elements:,} parameters are too many for this machine's memory"


class _StopBuilding(BaseException):
    """Not an Exception, which a builder might catch."""


def build_within(model: Model, most_elements: int) -> nn.Module:
    """A model of more elements is only counted, on the meta device.

    That is not tried first, because a builder may keep tensors that it makes there.
    """
    if isinstance(model.function, HuggingFaceModel) and model.function.full_size:
        if (elements := model.function.count_elements()) > most_elements:
            raise TooLarge(elements)
        return model.build(0)
    made = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal made
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            made += parameter.numel()
        if made > most_elements:
            raise _StopBuilding

    with nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            return model.build(0)
        except _StopBuilding:
            pass
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    try:
        with torch.device("meta"):
            made = count_elements(Model(model.function).build(0, lazily=True))
    except Exception:  # its builder reads a value, so what was counted so far must do
        raise TooLarge(made) from None
    if made > most_elements:
        raise TooLarge(made)
    return model.build(0)  # its builder ties or drops some of the parameters that it makes


def count_elements(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def affordable_elements() -> int:
    """For the probes alone."""
    return available_bytes() // PROBE_BYTES_AN_ELEMENT


def available_bytes() -> int:
    """Of the machine, or of the container if that has less."""
    free = [psutil.virtual_memory().available]
    for names in _CGROUPS:
        limit, use, statistics = (Path("/sys/fs/cgroup", name) for name in names)
        if limit.exists() and limit.read_text().strip().isdecimal():
            cache = _field(statistics, "inactive_file") + _field(statistics, "active_file")
            free.append(int(limit.read_text()) - int(use.read_text()) + cache)
    return min(free)


def _field(file: Path, name: str) -> int:
    found = file.exists() and re.search(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
