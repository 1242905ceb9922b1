"""What the transformers models share. Does not import transformers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.weights import perturb_weights

VOCABULARY = 37
HIDDEN_SIZE = 16
HEADS = 4  # tensor parallelism over two or four ranks must divide the heads
FEED_FORWARD_SIZE = 20
# For the encoders, whose default of 0.02 leaves queries and keys next to no gradient.
WEIGHT_STD = 0.1


def build_for_training(model_class: Any, config: Any, *, checkpoint: bool) -> nn.Module:
    model = model_class(config)
    perturb_weights(model)
    if checkpoint:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model


def logits_cross_entropy(output: Mapping[str, Tensor], label: Tensor) -> Tensor:
    """The mean loss over samples, or over all their positions."""
    return cross_entropy(output["logits"].flatten(0, -2), label.flatten())
