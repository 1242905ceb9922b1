"""A model that overwrites the outputs of its layers."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
WIDTH = 11
CLASSES = 5


class InPlaceBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(FEATURES, WIDTH)
        self.shift = nn.Parameter(torch.empty(WIDTH).uniform_(-0.5, 0.5))

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features).add_(self.shift).tanh_()


class InPlaceNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = InPlaceBlock()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.block(features)).mul_(1.5)


def build(checkpoint: bool = False) -> nn.Module:
    model = InPlaceNet()
    if checkpoint:
        checkpoint_activations(model.block)
    return model


@non_distributed_component_funcs.register(name="inline_op_model")
def components() -> Components:
    """In-place operations on a layer's output: backward hooks lost or fired out of order."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.Adam, cross_entropy
