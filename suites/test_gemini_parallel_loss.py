"""Gemini with tp_size and the model's own loss. The registry's models leave that to a criterion."""

from collections.abc import Callable
from typing import Any

import pytest

from components_to_test import llama
from harness.case import Case

# Both tensor-parallel ranks get words of this, in the plugin's multiples of 64.
VOCABULARY = 128


def llama_with_its_own_loss() -> tuple[Any, ...]:
    def widened(config: Any) -> Any:
        config.vocab_size = VOCABULARY
        return config

    build, train, _, optimizer_class, _ = llama.components(widened)
    texts = (tokens for (tokens, _), _ in zip(train, range(64), strict=False))
    batches = [{"input_ids": tokens, "labels": tokens} for tokens in texts]
    return build, batches, batches, optimizer_class, None


@pytest.mark.dist
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_colossalai_gemini_loss(precision: str, run_case: Callable[[Case], None]) -> None:
    """A strict xfail, by the ledger's gemini-tensor-parallel-loss-is-summed."""
    run_case(
        Case(
            model=f"{__file__}:llama_with_its_own_loss",
            engine="colossalai-gemini",
            options={"shard_param_frac": 1.0, "tp_size": 2},
            precision=precision,
        )
    )
