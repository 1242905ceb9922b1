"""Llama from transformers, on tokens that lie far apart in a long context."""

import functools
from typing import Any

import torch
from torch import nn

from components_to_test.batches import (
    NextTokens,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    DECODER,
    WEIGHT_STD,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Batch, Components, non_distributed_component_funcs

CONTEXT = 2**17


def draw_distant_tokens(config: Any, number: int, generator: torch.Generator) -> Batch:
    """Spread over the context, since rotary attention sees only the distances between tokens."""
    tokens, labels = NextTokens(config.vocab_size)(number, generator)
    positions = torch.randint(config.max_position_embeddings, tokens.shape, generator=generator)
    data = {
        "input_ids": tokens,
        # Without one, transformers 5 reads each gap as the start of another text.
        "attention_mask": torch.ones_like(tokens),
        "position_ids": positions.sort().values,
    }
    return data, labels


@non_distributed_component_funcs.register(name="llama_long")
def components(configure: Configure = as_it_is) -> Components:
    """Positions late in a long context: rotary frequencies rounded, or positions dropped."""
    from transformers import LlamaConfig, LlamaForCausalLM

    # Wider heads have more frequencies, and larger weights attend by them more sharply.
    own = {"max_position_embeddings": CONTEXT, "head_dim": 16, "initializer_range": WEIGHT_STD}
    config = configure(LlamaConfig(**DECODER | own))

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(LlamaForCausalLM, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(functools.partial(draw_distant_tokens, config))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
