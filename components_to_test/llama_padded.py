"""Llama from transformers, on texts of unequal lengths."""

import functools

import torch
from torch import nn

from components_to_test.batches import (
    BATCH_SIZE,
    IGNORED,
    SEQUENCE_LENGTH,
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
from components_to_test.registry import Batch, Components, non_distributed_component_funcs

PADDING = 0
SHORTEST_TEXT = 3


def draw_padded_texts(vocabulary: int, number: int, generator: torch.Generator) -> Batch:
    """Every other text is padded on the left: only there does a causal model need the mask."""
    tokens, labels = NextTokens(vocabulary)(number, generator)
    lengths = torch.randint(SHORTEST_TEXT, SEQUENCE_LENGTH, (BATCH_SIZE, 1), generator=generator)
    lengths[0] = SEQUENCE_LENGTH  # a batch is as long as its longest text
    is_text = torch.arange(SEQUENCE_LENGTH) < lengths
    is_text[1::2] = is_text[1::2].flip(1)
    data = {"input_ids": tokens.masked_fill(~is_text, PADDING), "attention_mask": is_text.long()}
    return data, labels.masked_fill(~is_text, IGNORED)


@non_distributed_component_funcs.register(name="llama_padded")
def components(configure: Configure = as_it_is) -> Components:
    """Padded batches with ignored labels: a mask that is dropped, or cut at the wrong place."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = configure(LlamaConfig(**DECODER, pad_token_id=PADDING))

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(LlamaForCausalLM, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(functools.partial(draw_padded_texts, config.vocab_size))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
