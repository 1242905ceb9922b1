"""Legacy ZeRO's load_state_dict ignores the buffers in the state dict."""

from verdict import conclude

import torch
from torch import nn

from colossalai_legacy_setup import build
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model, _ = build(lambda: nn.BatchNorm1d(1))
    model.load_state_dict(model.state_dict() | {"running_mean": torch.tensor([5.0])})
    actual = model.module.running_mean.item()
    print(f"running mean after loading: expected 5.0, got {actual}")
    return actual != 5.0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
