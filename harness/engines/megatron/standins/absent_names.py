"""Two places ask whether they have something of Transformer Engine's, and fail without it."""

from typing import Any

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
    """For Megatron-FSDP under tensor parallelism."""
    _fsdp_adapter().TELinear = type("TELinear", (), {})


@stand_in(
    "Transformer Engine's product in the router, by Megatron's own fallback",
    lambda: not hasattr(_routing(), "te_general_gemm"),
    _ON,
)
def install_router_product() -> None:
    _routing().te_general_gemm = None
