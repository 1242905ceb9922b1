"""What this torch's gloo can do, found by trying it in a private group of one rank."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from harness.ranks import resolve_backend
from harness.ranks.ports import LOOPBACK


def _average(group: Any) -> Any:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.AVG  # type: ignore[assignment]
    return group.allreduce([torch.zeros(1)], options)


_TRIALS: dict[str, Callable[[Any], Any]] = {
    "reduce_scatter": lambda group: group.reduce_scatter([torch.zeros(1)], [[torch.zeros(1)]]),
    "all_to_all": lambda group: group.alltoall([torch.zeros(1)], [torch.zeros(1)]),
    "ReduceOp.AVG": _average,
}


@functools.cache
def gloo_has(operation: str) -> bool:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=LOOPBACK)]
    group = gloo(dist.HashStore(), 0, 1, options)
    try:
        _TRIALS[operation](group).wait()
    except RuntimeError as error:
        if "does not support" in str(error) or "Cannot use" in str(error):
            return False
        raise
    return True


def why_no_average(asker: str) -> str | None:
    """No stand-in fills this gap: it would have to do the very division that is being checked."""
    if resolve_backend() != "gloo" or gloo_has("ReduceOp.AVG"):
        return None
    return (
        f"{asker} reduces fp32 and bf16 gradients with ReduceOp.AVG, which gloo lacks in torch "
        f"{torch.__version__}: use GPUs, or pip install --upgrade torch"
    )
