"""ALBERT from transformers."""

import torch
from torch import nn

from components_to_test.batches import (
    SEQUENCE_LENGTH,
    LabelledTokens,
    train_and_test_loaders,
)
from components_to_test.checkpointing import checkpoint_activations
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


@non_distributed_component_funcs.register(name="albert")
def components(configure: Configure = as_it_is) -> Components:
    """One transformer layer shared by every depth: a whole block reduced or freed too early."""
    from transformers import AlbertConfig, AlbertForSequenceClassification

    config = configure(
        AlbertConfig(
            vocab_size=VOCABULARY,
            max_position_embeddings=SEQUENCE_LENGTH,
            embedding_size=11,
            num_hidden_layers=2,
            hidden_size=HIDDEN_SIZE,
            intermediate_size=FEED_FORWARD_SIZE,
            num_attention_heads=HEADS,
            num_labels=CLASSES,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            classifier_dropout_prob=0.0,
            hidden_act="gelu",
            pad_token_id=None,
            initializer_range=WEIGHT_STD,
            attn_implementation="eager",
        )
    )

    def build(checkpoint: bool = False) -> nn.Module:
        model = build_for_training(AlbertForSequenceClassification, config, checkpoint=False)
        if checkpoint:
            # transformers offers no checkpointing for ALBERT.
            checkpoint_activations(model.get_submodule("albert.encoder.albert_layer_groups.0"))
        return model

    train, test = train_and_test_loaders(LabelledTokens(config.vocab_size, config.num_labels))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
