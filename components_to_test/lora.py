"""Frozen linear layers with trained low-rank adapters."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
WIDTH = 11
CLASSES = 5
ADAPTER_RANK = 3


class LoraLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.base = nn.Linear(in_features, out_features).requires_grad_(False)
        self.lora_a = nn.Linear(in_features, ADAPTER_RANK, bias=False)
        # Not the customary zeros, which would leave A without a gradient in the first step.
        self.lora_b = nn.Linear(ADAPTER_RANK, out_features, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.base(hidden) + self.lora_b(self.lora_a(hidden))


def build(checkpoint: bool = False) -> nn.Module:
    blocks = [
        nn.Sequential(LoraLinear(FEATURES, WIDTH), nn.Tanh()),
        nn.Sequential(LoraLinear(WIDTH, CLASSES)),
    ]
    if checkpoint:
        checkpoint_activations(*blocks)
    return nn.Sequential(*blocks)


@non_distributed_component_funcs.register(name="lora")
def components() -> Components:
    """Frozen weights beside trained ones: decayed, stepped, or left out of a checkpoint."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.AdamW, cross_entropy
