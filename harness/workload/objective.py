"""The loss that every engine and every reference pass computes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Under which a batch that is one dict holds its label, and a model without a criterion takes it.
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


class Batch(NamedTuple):
    data: Any
    label: Any


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


class Objective:
    """A model's criterion, in fp32 or better, which remembers each loss that it computed.

    `weight` multiplies the loss. Checks use it to steer the size of a step's gradient.
    """

    def __init__(
        self,
        criterion: Callable[..., Tensor] | None,
        dtype: torch.dtype = torch.float32,
        forward: inspect.Signature | None = None,
    ) -> None:
        """`forward` is the plain model's, which says how it takes a batch of several inputs."""
        self._criterion = criterion
        self._forward = forward or inspect.signature(lambda data=None, *more, **named: None)
        self._dtype = dtype
        self._losses: list[Tensor] = []
        self.weight = 1.0

    def __call__(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        """Runs the model on one micro-batch and returns its mean loss."""
        label = (batch.label,) if self._criterion is None else ()
        args, kwargs = _arguments(self._forward, batch.data, label)
        return self.of_output(model(*args, **kwargs), batch.label)

    def of_output(self, output: Any, label: Any) -> Tensor:
        """The loss of an output, for pipelines, which run the model themselves."""
        output, label = cast_floats((output, label), self._dtype)
        loss = _own_loss(output) if self._criterion is None else self._criterion(output, label)
        self._losses.append(loss.detach().clone())
        return loss * self.weight

    def take_losses(self) -> list[float]:
        """The unweighted losses since the last call."""
        losses, self._losses = self._losses, []
        return [loss.item() for loss in losses]


def _own_loss(output: Any) -> Tensor:
    """Of a model that has no criterion."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        return output["loss"]
    if hasattr(output, "loss"):
        return output.loss
    return next((each for each in output if torch.is_tensor(each) and each.numel() == 1), output[0])


def _arguments(
    forward: inspect.Signature, data: Any, label: tuple[Any, ...]
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """A dict or a tuple is spread over the model's parameters, unless it takes them as one."""
    if isinstance(data, Tensor) and not label:
        return (data,), {}
    if isinstance(data, Mapping):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in forward.parameters.values())
        named = {key: data[key] for key in data if takes_any or key in forward.parameters}
        free = [key for key in LABEL_KEYS if key in forward.parameters and key not in named]
        labelled = dict(zip(free, label, strict=False))
        if named and _binds(forward, **named, **labelled):
            return (), named | labelled
    ways = [(data, *label), (data,)]
    if isinstance(data, tuple | list):
        ways.append((*data, *label))
    return next((args for args in ways if _binds(forward, *args)), ways[0]), {}


def _binds(forward: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        forward.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
