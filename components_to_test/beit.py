"""BEiT from transformers."""

import torch
from torch import nn

from components_to_test.batches import (
    LabelledFeatures,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    FEED_FORWARD_SIZE,
    HEADS,
    HIDDEN_SIZE,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Components, non_distributed_component_funcs

IMAGE_SIZE = 6
CLASSES = 5


@non_distributed_component_funcs.register(name="beit")
def components(configure: Configure = as_it_is) -> Components:
    """Bare parameters (class token, layer scales) that hooks on leaf modules never gather."""
    from transformers import BeitConfig, BeitForImageClassification

    config = configure(
        BeitConfig(
            image_size=IMAGE_SIZE,
            patch_size=3,
            num_hidden_layers=1,
            hidden_size=HIDDEN_SIZE,
            intermediate_size=FEED_FORWARD_SIZE,
            num_attention_heads=HEADS,
            num_labels=CLASSES,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            drop_path_rate=0.0,
            use_absolute_position_embeddings=True,
            # The default of 0.1 would leave the layer a sliver of the gradient.
            layer_scale_init_value=1.0,
            attn_implementation="eager",
        )
    )

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(BeitForImageClassification, config, checkpoint=checkpoint)

    shape = (config.num_channels, config.image_size, config.image_size)
    train, test = train_and_test_loaders(LabelledFeatures(shape, config.num_labels))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
