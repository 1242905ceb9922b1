"""With CPU placement, legacy ZeRO cannot train after an evaluation pass. Needs a GPU."""

from verdict import conclude, raises

import torch
from torch import nn

from colossalai_legacy_setup import build
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = build(lambda: nn.Sequential(*(nn.Linear(1, 1) for _ in range(3))))
    features = torch.ones(1, 1, device="cuda", requires_grad=True)

    def train() -> None:
        optimizer.backward(model(features).sum())
        optimizer.step()
        optimizer.zero_grad()

    train()
    train()
    with torch.no_grad():
        model(features)
    return raises(train, "PRE (FWD|BWD) param.data must be on CUDA")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
