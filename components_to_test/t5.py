"""T5 from transformers."""

import functools

import torch
from torch import nn

from components_to_test.batches import (
    BATCH_SIZE,
    NextTokens,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    FEED_FORWARD_SIZE,
    HEADS,
    HIDDEN_SIZE,
    VOCABULARY,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Batch, Components, non_distributed_component_funcs

SOURCE_LENGTH = 6  # not the target's, so that the two cannot stand in for each other


def draw_translations(vocabulary: int, number: int, generator: torch.Generator) -> Batch:
    target, labels = NextTokens(vocabulary)(number, generator)
    source = torch.randint(vocabulary, (BATCH_SIZE, SOURCE_LENGTH), generator=generator)
    return {"input_ids": source, "decoder_input_ids": target}, labels


@non_distributed_component_funcs.register(name="t5")
def components(configure: Configure = as_it_is) -> Components:
    """An encoder and a decoder on one embedding: a gradient that reaches only one of them."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = configure(
        T5Config(
            vocab_size=VOCABULARY,
            d_model=HIDDEN_SIZE,
            d_kv=HIDDEN_SIZE // HEADS,
            d_ff=FEED_FORWARD_SIZE,
            num_layers=2,
            num_heads=HEADS,
            relative_attention_num_buckets=8,
            feed_forward_proj="silu",  # the default is a ReLU
            dropout_rate=0.0,
            use_cache=False,
        )
    )

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(T5ForConditionalGeneration, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(functools.partial(draw_translations, config.vocab_size))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
