"""Mistral from transformers."""

import torch
from torch import nn

from components_to_test.batches import (
    NextTokens,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    DECODER,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Components, non_distributed_component_funcs

WINDOW = 3


@non_distributed_component_funcs.register(name="mistral")
def components(configure: Configure = as_it_is) -> Components:
    """Grouped-query attention in a sliding window: a plain causal mask in the window's place."""
    from transformers import MistralConfig, MistralForCausalLM

    config = configure(MistralConfig(**DECODER, sliding_window=WINDOW))

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(MistralForCausalLM, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(NextTokens(config.vocab_size))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
