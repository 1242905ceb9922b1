"""LLaVA from transformers, as it is fine-tuned: with its vision tower frozen."""

import functools
from typing import Any

import torch
from torch import nn

from components_to_test.batches import (
    IGNORED,
    LabelledFeatures,
    NextTokens,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    DECODER,
    FEED_FORWARD_SIZE,
    HEADS,
    VOCABULARY,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Batch, Components, non_distributed_component_funcs

IMAGE_TOKEN = VOCABULARY - 1


def draw_captions(config: Any, number: int, generator: torch.Generator) -> Batch:
    """A word, a placeholder for each patch of the image, and more words."""
    vision = config.vision_config
    shape = (vision.num_channels, vision.image_size, vision.image_size)
    images, _ = LabelledFeatures(shape, classes=1)(number, generator)
    tokens, labels = NextTokens(config.image_token_index)(number, generator)
    patches = (vision.image_size // vision.patch_size) ** 2
    tokens[:, 1 : 1 + patches] = config.image_token_index
    labels[:, :patches] = IGNORED
    return {"input_ids": tokens, "pixel_values": images}, labels


@non_distributed_component_funcs.register(name="llava")
def components(configure: Configure = as_it_is) -> Components:
    """A frozen vision tower before a trained decoder: blocks that no backward pass visits."""
    from transformers import (
        CLIPVisionConfig,
        LlamaConfig,
        LlavaConfig,
        LlavaForConditionalGeneration,
    )

    tower = CLIPVisionConfig(
        image_size=6,
        patch_size=3,
        hidden_size=12,
        intermediate_size=FEED_FORWARD_SIZE,
        num_hidden_layers=2,  # LLaVA reads the last but one
        num_attention_heads=HEADS,
    )
    decoder = LlamaConfig(**DECODER | {"num_hidden_layers": 1})
    config = configure(
        LlavaConfig(vision_config=tower, text_config=decoder, image_token_index=IMAGE_TOKEN)
    )
    if not hasattr(config, "image_seq_length"):
        raise ModuleNotFoundError("this LLaVA takes one token an image", name="transformers~=4.51")

    def build(checkpoint: bool = False) -> nn.Module:
        model = build_for_training(LlavaForConditionalGeneration, config, checkpoint=checkpoint)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("vision_tower." not in name)
        return model

    train, test = train_and_test_loaders(functools.partial(draw_captions, config))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
