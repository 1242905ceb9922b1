"""Counts a model's weights without letting it fill the memory."""

import torch
from torch import nn

from harness.workload.hugging_face import HuggingFaceModel
from harness.workload.model import Model


class _TooLarge(BaseException):
    """Not an Exception, which a builder might catch."""


def count_elements(model: Model, affordable: int) -> int:
    """A model of more than `affordable` elements is built on the meta device only.

    That is not tried first, because a builder may keep tensors that it makes there.
    """
    if isinstance(model.function, HuggingFaceModel):
        return model.function.count_elements()
    made = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal made
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            made += parameter.numel()
        if made > affordable:
            raise _TooLarge

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    try:
        return _elements(model.build(0))
    except (_TooLarge, MemoryError):
        pass
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
    finally:
        hook.remove()
    try:
        with torch.device("meta"):
            return _elements(Model(model.function).build(0))
    except Exception:  # its builder reads a value, so what was counted so far must do
        return made


def _elements(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
