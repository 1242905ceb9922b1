"""The hybrid plugin's checkpoint of GPT-2, which the registry's 37 words crash before it exists."""

from collections.abc import Callable
from typing import Any

import pytest
from torch import nn

from components_to_test import gpt2
from components_to_test.registry import Components
from harness.case import Case

# Two tensor-parallel ranks share this without padding, even in the plugin's multiples of 64.
VOCABULARY = 128


def unpadded_gpt2() -> Components:
    build_padded, train, test, optimizer_class, criterion = gpt2.components()

    def build(checkpoint: bool = False) -> nn.Module:
        model: Any = build_padded(checkpoint=checkpoint)
        model.resize_token_embeddings(VOCABULARY)
        return model

    return build, train, test, optimizer_class, criterion


@pytest.mark.dist
@pytest.mark.parametrize("zero", [False, True], ids=["ddp", "zero"])
def test_colossalai_hybrid_checkpoint(zero: bool, run_case: Callable[[Case], None]) -> None:
    """A strict xfail, by the ledger's colossalai-hybrid-saved-fused-moments."""
    run_case(
        Case(
            check="checkpoint",
            model=f"{__file__}:unpadded_gpt2",
            engine="colossalai-hybrid",
            options={"parallel": "tp", "zero": zero},
            precision="bf16" if zero else "fp32",
        )
    )
