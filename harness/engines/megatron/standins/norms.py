"""Sequence parallelism takes only the fused norms of Transformer Engine or Apex.

All that it needs of them is a mark on their weights, by which Megatron sums those gradients over
the tensor-parallel ranks.
"""

import copy
from typing import Any

from harness.engines.standins import stand_in


class MarkedNorm:
    """For a layer's spec, which takes a class."""

    def __new__(cls, config: Any, **sizes: Any) -> Any:
        from megatron.core.transformer.torch_norm import WrappedTorchNorm

        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = WrappedTorchNorm(unsplit, **sizes)
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
        return norm


@stand_in("Transformer Engine's sequence-parallel norms, by torch's", on=["emulated", "nccl"])
def install() -> None:
    """Only names it: nothing is patched."""
