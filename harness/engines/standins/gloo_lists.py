"""The collectives on lists of tensors, for a gloo that has them only on one flat tensor.

The lists are laid end to end, and gloo's own collective sends and reduces them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.standins import stand_in
from harness.engines.standins.gloo_support import gloo_has


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _reduce_scatter(output: Tensor, input_list: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    flat_output = output.detach().view(-1)
    return dist.reduce_scatter_tensor(flat_output, _end_to_end(input_list), *args, **kwargs)


def _all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: Any = None) -> None:
    output_sizes, input_sizes = ([part.numel() for part in side] for side in (outputs, inputs))
    received = outputs[0].new_empty(sum(output_sizes))
    dist.all_to_all_single(received, _end_to_end(inputs), output_sizes, input_sizes, group)
    for output, part in zip(outputs, received.split(output_sizes), strict=True):
        output.detach().copy_(part.view_as(output))


def _missing() -> dict[str, Any]:
    on_lists = {"reduce_scatter": _reduce_scatter, "all_to_all": _all_to_all}
    return {name: function for name, function in on_lists.items() if not gloo_has(name)}


@stand_in("gloo's reduce_scatter and all_to_all on lists", needed=lambda: bool(_missing()))
def install() -> None:
    vars(dist).update(_missing())
