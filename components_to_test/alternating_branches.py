"""A model that takes one of two branches in turn, and so the same one on every rank."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint as recomputed

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.registry import Components, non_distributed_component_funcs

FEATURES = 7
WIDTH = 11
CLASSES = 5
# fp32 cannot hold the odd numbers from here on, so a checkpoint that casts the count shows it.
FIRST_PASS = 2**24 + 1


class AlternatingNet(nn.Module):
    passes: Tensor

    def __init__(self, recomputes: bool) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.register_buffer("passes", torch.tensor(FIRST_PASS))
        self._recomputes = recomputes

    def forward(self, features: Tensor) -> Tensor:
        branch = self.branches[int(self.passes) % len(self.branches)]
        if self.training:
            self.passes += 1
        hidden = self.stem(features)
        for layer in (self.shared, branch, self.shared):
            hidden = hidden + self._call(layer, hidden).tanh()
        return self.head(hidden)

    def _call(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        if self._recomputes and torch.is_grad_enabled():
            # Each use gets a backward pass of its own, so a gradient arrives in two parts.
            return recomputed(layer, hidden, use_reentrant=True)
        return layer(hidden)


def build(checkpoint: bool = False) -> nn.Module:
    return AlternatingNet(recomputes=checkpoint)


@non_distributed_component_funcs.register(name="alternating_branches")
def components() -> Components:
    """Layers used in turn, and reentrant recomputation: a gradient kept, lost or overwritten."""
    train, test = train_and_test_loaders(LabelledFeatures((FEATURES,), CLASSES))
    return build, train, test, torch.optim.AdamW, cross_entropy
