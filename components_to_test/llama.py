"""Llama from transformers."""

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


@non_distributed_component_funcs.register(name="llama")
def components(configure: Configure = as_it_is) -> Components:
    """Grouped-query attention and rotary buffers: heads split wrongly, buffers cast or lost."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = configure(LlamaConfig(**DECODER, attn_implementation="eager"))

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(LlamaForCausalLM, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(NextTokens(config.vocab_size))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
