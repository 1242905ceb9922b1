"""A frozen base in bf16 with fp32 adapters, as PEFT leaves a model."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.lora import CLASSES, FEATURES, WIDTH, LoraLinear
from components_to_test.registry import Components, non_distributed_component_funcs


class MixedLoraLinear(LoraLinear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.base.to(torch.bfloat16)

    def forward(self, hidden: Tensor) -> Tensor:
        base = self.base(hidden.to(self.base.weight.dtype))
        adapted = self.lora_b(self.lora_a(hidden.to(self.lora_a.weight.dtype)))
        return (base + adapted).to(base.dtype)


def build(checkpoint: bool = False) -> nn.Module:
    blocks = [
        nn.Sequential(MixedLoraLinear(FEATURES, WIDTH), nn.Tanh()),
        nn.Sequential(MixedLoraLinear(WIDTH, CLASSES)),
    ]
    if checkpoint:
        checkpoint_activations(*blocks)
    return nn.Sequential(*blocks)


@non_distributed_component_funcs.register(name="lora_bf16")
def components() -> Components:
    """A bf16 frozen base with fp32 adapters: one cast to the other's dtype, or both bucketed."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.AdamW, cross_entropy
