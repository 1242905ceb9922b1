"""A model that trains with torch's Muon, and with AdamW for what is not a matrix."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from components_to_test.batches import LabelledFeatures, train_and_test_loaders
from components_to_test.checkpointing import checkpoint_activations
from components_to_test.registry import Components, non_distributed_component_funcs

# Many positions and few features give gradients of full rank. Muon blows up the rounding in
# any direction that a gradient lacks.
POSITIONS = 8
FEATURES = 5
CLASSES = 11


class MuonWithAdamW(torch.optim.Optimizer):
    """Goes by each tensor's shape as it steps, so it keeps the groups that it was given."""

    def __init__(self, params: Iterable[Any], lr: float = 2**-6, weight_decay: float = 2**-3):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for algorithm, for_matrices in ((torch.optim.Muon, True), (torch.optim.AdamW, False)):
                if tensors := [p for p in group["params"] if (p.ndim == 2) == for_matrices]:
                    part = algorithm(tensors, lr=group["lr"], weight_decay=group["weight_decay"])
                    part.state = self.state
                    part.step()
        return loss


def build(checkpoint: bool = False) -> nn.Module:
    blocks = [
        nn.Sequential(nn.Linear(FEATURES, 10), nn.Tanh()),
        nn.Sequential(nn.Linear(10, 6), nn.Tanh()),
        nn.Sequential(nn.Linear(6, CLASSES)),
    ]
    if checkpoint:
        checkpoint_activations(*blocks)
    return nn.Sequential(*blocks)


def loss_at_each_position(logits: Tensor, label: Tensor) -> Tensor:
    labels = (label[:, None] + torch.arange(POSITIONS, device=label.device)) % CLASSES
    return POSITIONS**0.5 * cross_entropy(logits.flatten(0, 1), labels.flatten())


@non_distributed_component_funcs.register(name="muon")
def components() -> Components:
    """An optimizer that needs whole matrices, and is given flat shards."""
    if not hasattr(torch.optim, "Muon"):
        raise ModuleNotFoundError("this torch has no Muon, which came in 2.9", name="torch~=2.9")
    train, test = train_and_test_loaders(LabelledFeatures((POSITIONS, FEATURES), CLASSES))
    return build, train, test, MuonWithAdamW, loss_at_each_position
