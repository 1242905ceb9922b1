"""Megatron puts `torch.compile` around small functions, and emulated GPUs run no Triton."""

import torch

from harness.engines.standins import stand_in


@stand_in("Megatron's compiled functions, run uncompiled", on=["emulated"])
def install() -> None:
    torch.compiler.set_stance("force_eager")
