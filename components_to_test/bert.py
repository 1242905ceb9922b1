"""BERT from transformers."""

import torch
from torch import nn

from components_to_test.batches import (
    SEQUENCE_LENGTH,
    LabelledTokens,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    FEED_FORWARD_SIZE,
    HEADS,
    HIDDEN_SIZE,
    VOCABULARY,
    WEIGHT_STD,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Components, non_distributed_component_funcs

CLASSES = 5


@non_distributed_component_funcs.register(name="bert")
def components(configure: Configure = as_it_is) -> Components:
    """Many small tensors, and embedding rows without a gradient: slips at bucket boundaries."""
    from transformers import BertConfig, BertForSequenceClassification

    config = configure(
        BertConfig(
            vocab_size=VOCABULARY,
            max_position_embeddings=SEQUENCE_LENGTH,
            num_hidden_layers=2,
            hidden_size=HIDDEN_SIZE,
            intermediate_size=FEED_FORWARD_SIZE,
            num_attention_heads=HEADS,
            num_labels=CLASSES,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            use_cache=False,
            pad_token_id=None,
            initializer_range=WEIGHT_STD,
            attn_implementation="eager",
        )
    )

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(BertForSequenceClassification, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(LabelledTokens(config.vocab_size, config.num_labels))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
