"""Megatron's modules as the plain ones that they fuse, so that overflows can be planted in them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from harness.engines.megatron.plain_names import Piece
from harness.engines.reader import joined


class PlainModule(nn.Module):
    """Its weights are this rank's pieces, cut from Megatron's anew at each use."""

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        vars(self).update(owner=owner, pieces={})

    def __getattr__(self, name: str) -> Any:
        if (piece := vars(self)["pieces"].get(name)) is None:
            return super().__getattr__(name)
        values = joined(getattr(self.owner, name).reshape(-1), piece.runs)
        shape = piece.region.shape  # by which the planting knows a tensor that is not split
        return values.view(shape) if len(values) == math.prod(shape) else values

    def register_forward_hook(self, hook: Callable[..., Any], **settings: Any) -> Any:
        def on_first_output(_: nn.Module, inputs: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return hook(self, inputs, output)
            return hook(self, inputs, output[0]), *output[1:]  # a bias, left for the next op

        return self.owner.register_forward_hook(on_first_output, **settings)


def plain_modules(
    networks: Sequence[nn.Module], pieces: Mapping[Any, Sequence[Piece]]
) -> dict[str, nn.Module]:
    modules: dict[str, nn.Module] = {}
    for owner in (module for network in networks for module in network.modules()):
        for attribute, parameter in owner.named_parameters(recurse=False):
            for piece in pieces[parameter]:
                module = modules.setdefault(piece.name.rpartition(".")[0], PlainModule(owner))
                vars(module)["pieces"][attribute] = piece
    return modules
