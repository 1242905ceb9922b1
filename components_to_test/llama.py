"""Llama from transformers."""

import torch
from torch import nn

from components_to_test.batches import (
    SEQUENCE_LENGTH,
    NextTokens,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    FEED_FORWARD_SIZE,
    HEADS,
    HIDDEN_SIZE,
    VOCABULARY,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Components, non_distributed_component_funcs


@non_distributed_component_funcs.register(name="llama")
def components() -> Components:
    """Grouped-query attention and rotary buffers: heads split wrongly, buffers cast or lost."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def build(checkpoint: bool = False) -> nn.Module:
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            max_position_embeddings=SEQUENCE_LENGTH,
            hidden_size=HIDDEN_SIZE,
            intermediate_size=FEED_FORWARD_SIZE,
            num_hidden_layers=2,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS // 2,
            use_cache=False,
            attn_implementation="eager",
        )
        return build_for_training(LlamaForCausalLM, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(NextTokens(VOCABULARY))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
