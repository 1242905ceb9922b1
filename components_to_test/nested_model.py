"""Modules inside modules, where parents own parameters too."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
CLASSES = 5


class ScaledBlock(nn.Module):
    """Uses a parameter of its own both before and after it calls its child."""

    def __init__(self, child: nn.Module) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.empty(FEATURES).uniform_(0.75, 1.25))
        self.child = child

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.child(hidden * self.scale).tanh() * self.scale


class NestedNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.outer = ScaledBlock(ScaledBlock(nn.Linear(FEATURES, FEATURES)))
        self.head = nn.Linear(FEATURES, CLASSES)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.outer(features))


def build(checkpoint: bool = False) -> nn.Module:
    model = NestedNet()
    if checkpoint:
        checkpoint_activations(model.outer.child)
    return model


@non_distributed_component_funcs.register(name="nested_model")
def components() -> Components:
    """Parameters at several depths: a parent's weight freed or missed around a child's call."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.Adam, cross_entropy
