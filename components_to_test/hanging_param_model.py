"""A model with a parameter that never gets a gradient."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
WIDTH = 11
CLASSES = 5


class HangingParameterNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh())
        # Between the used layers, so that it leaves a hole in the middle of a flat buffer.
        self.unused = nn.Linear(WIDTH, CLASSES, bias=False)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.stem(features))


def build(checkpoint: bool = False) -> nn.Module:
    model = HangingParameterNet()
    if checkpoint:
        checkpoint_activations(model.stem)
    return model


@non_distributed_component_funcs.register(name="hanging_param_model")
def components() -> Components:
    """A parameter never used: a bucket that waits for it, or neighbours shifted into its place."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.Adam, cross_entropy
