"""A model that calls one layer twice."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
WIDTH = 11
CLASSES = 5


class RepeatedLayerNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.repeated = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.stem(features)
        for _ in range(2):
            hidden = hidden + self.repeated(hidden).tanh()
        return self.head(hidden)


def build(checkpoint: bool = False) -> nn.Module:
    model = RepeatedLayerNet()
    if checkpoint:
        checkpoint_activations(model.repeated)
    return model


@non_distributed_component_funcs.register(name="repeated_computed_layers")
def components() -> Components:
    """A layer called twice: its gradient reduced, or its weight freed, after only one use."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.Adam, cross_entropy
