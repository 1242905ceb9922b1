"""With CPU placement, legacy ZeRO cannot train after an evaluation pass. Needs a GPU."""

import torch
from colossalai_legacy_setup import build
from colossalai_on_cpu import raises, run
from torch import nn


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
    return raises(train, AssertionError)


if __name__ == "__main__":
    run(bug_shows, world_size=1)
