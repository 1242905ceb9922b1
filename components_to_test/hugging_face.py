"""What the transformers models share. Does not import transformers."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import SEQUENCE_LENGTH
from components_to_test.weights import perturb_weights

VOCABULARY = 37
HIDDEN_SIZE = 16
HEADS = 4  # tensor parallelism over two or four ranks must divide the heads
FEED_FORWARD_SIZE = 20
# For the encoders, whose default of 0.02 leaves queries and keys next to no gradient.
WEIGHT_STD = 0.1
# For the configs of Llama and its kin.
DECODER: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": SEQUENCE_LENGTH,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": FEED_FORWARD_SIZE,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS // 2,
    "use_cache": False,
}
_SDPA_CAME_LATE = ("albert", "beit", "bert", "gpt2")

Configure = Callable[[Any], Any]
"""From a model's config to the one that it is built with. `--model-config` passes one."""


def as_it_is(config: Any) -> Any:
    return config


def build_for_training(model_class: Any, config: Any, *, checkpoint: bool) -> nn.Module:
    wants_sdpa = config._attn_implementation == "sdpa"
    if wants_sdpa and not model_class._supports_sdpa and config.model_type in _SDPA_CAME_LATE:
        raise ModuleNotFoundError("this release has no SDPA for it", name="transformers~=4.51")
    model = model_class(copy.deepcopy(config))  # a model keeps its config, and changes it
    perturb_weights(model)
    if checkpoint:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model


def logits_cross_entropy(output: Mapping[str, Tensor], label: Tensor) -> Tensor:
    """The mean loss over samples, or over all their positions whose label is not ignored."""
    return cross_entropy(output["logits"].flatten(0, -2), label.flatten())
