"""Parameters that no world size splits evenly."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
WIDTH = 13
CLASSES = 5


class AwkwardBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(FEATURES, WIDTH)
        self.scalar = nn.Parameter(torch.empty(()).uniform_(0.75, 1.25))
        self.single = nn.Parameter(torch.empty(1).uniform_(0.25, 0.5))
        self.pair = nn.Parameter(torch.empty(2).uniform_(0.5, 1.0))
        # Long enough for every rank, but only one gets anything if it is split by rows.
        self.row = nn.Parameter(torch.empty(1, WIDTH).uniform_(0.75, 1.25))

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.linear(features) * self.scalar + self.single
        return (self.pair[0] * hidden.tanh() + self.pair[1] * gelu(hidden)) * self.row


def build(checkpoint: bool = False) -> nn.Module:
    block = AwkwardBlock()
    if checkpoint:
        checkpoint_activations(block)
    return nn.Sequential(block, nn.Linear(WIDTH, CLASSES))


@non_distributed_component_funcs.register(name="awkward_shapes")
def components() -> Components:
    """A scalar, fewer elements than ranks, prime sizes: wrong padding and empty shards."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.AdamW, cross_entropy
