"""The smallest model: a sequence of blocks that a pipeline can cut anywhere."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
CLASSES = 5


def build(checkpoint: bool = False) -> nn.Module:
    # Even hidden widths, so that tensor parallelism can split either pair of layers.
    blocks = [
        nn.Sequential(nn.Linear(FEATURES, 10), nn.Tanh()),
        nn.Sequential(nn.Linear(10, 14), nn.Tanh()),
        nn.Sequential(nn.Linear(14, CLASSES)),
    ]
    if checkpoint:
        checkpoint_activations(*blocks)
    return nn.Sequential(*blocks)


@non_distributed_component_funcs.register(name="simple_net")
def components() -> Components:
    """Faults that need no special model: gradients wrongly reduced, scaled or accumulated."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.Adam, cross_entropy
