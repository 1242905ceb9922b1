"""Tiny models that each expose one kind of sharding fault. Importing this registers them all."""

from components_to_test import (
    albert,
    alternating_branches,
    awkward_shapes,
    beit,
    bert,
    gpt2,
    hanging_param_model,
    inline_op_model,
    llama,
    lora,
    moe,
    nested_model,
    repeated_computed_layers,
    resnet,
    simple_net,
)

__all__ = [
    "albert",
    "alternating_branches",
    "awkward_shapes",
    "beit",
    "bert",
    "gpt2",
    "hanging_param_model",
    "inline_op_model",
    "llama",
    "lora",
    "moe",
    "nested_model",
    "repeated_computed_layers",
    "resnet",
    "simple_net",
]
