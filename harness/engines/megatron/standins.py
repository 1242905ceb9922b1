"""Stand-ins for what Megatron expects of Transformer Engine and its own processes."""

import copy
import functools
import queue
from typing import Any

import torch

from harness.engines.standins import stand_in

_ON = ("emulated", "nccl")


def _fsdp_adapter() -> Any:
    from megatron.core.distributed.fsdp import mcore_fsdp_adapter

    return mcore_fsdp_adapter


def _routing() -> Any:
    from megatron.core.transformer.moe import moe_utils

    return moe_utils


@stand_in(
    "Transformer Engine's TELinear, by a class that no layer has",
    lambda: not isinstance(getattr(_fsdp_adapter(), "TELinear", object), type),
    _ON,
)
def install_linear() -> None:
    """Under tensor parallelism, Megatron-FSDP asks for this class and fails without it."""
    _fsdp_adapter().TELinear = type("TELinear", (), {})


@stand_in(
    "Transformer Engine's product in the router, by Megatron's own fallback",
    lambda: not hasattr(_routing(), "te_general_gemm"),
    _ON,
)
def install_router_product() -> None:
    _routing().te_general_gemm = None


def mend_router_when_used(moe_utils: Any) -> None:
    """For the user's own programs. Without Transformer Engine, 0.16 leaves that name undefined."""
    product = getattr(moe_utils, "router_gating_linear", None)
    if product is None or hasattr(moe_utils, "te_general_gemm"):
        return

    @functools.wraps(product)
    def mended_product(*args: Any, **kwargs: Any) -> Any:
        install_router_product(torch.device("cuda"))
        return product(*args, **kwargs)

    moe_utils.router_gating_linear = mended_product


class MarkedNorm:
    """Sequence parallelism takes only the fused norms of Transformer Engine or Apex.

    All that it needs of them is a mark on their weights, by which Megatron sums those gradients
    over the tensor-parallel ranks. This is a class because a layer's spec takes one.
    """

    def __new__(cls, config: Any, **sizes: Any) -> Any:
        from megatron.core.transformer.torch_norm import WrappedTorchNorm

        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = WrappedTorchNorm(unsplit, **sizes)
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
        return norm


@stand_in("Transformer Engine's sequence-parallel norms, by torch's", on=["emulated", "nccl"])
def install_marked_norms() -> None:
    """Only names it: nothing is patched."""


@stand_in("the checkpoint writer's queue server, by a queue in the rank", on=["emulated", "nccl"])
def install_writer_queue() -> None:
    """Megatron's checkpoint writer starts a server process on each rank, and never stops it.

    That process imports torch, to hold one queue. In a blocking save both its ends are the rank's.
    """
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()
