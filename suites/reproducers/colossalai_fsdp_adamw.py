"""TorchFSDPPlugin cannot boost the AdamW of recent torch releases."""

import torch
from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import boost
from torch import nn


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.booster.plugin import TorchFSDPPlugin

    layer = nn.Linear(2, 1)
    try:
        boost(TorchFSDPPlugin(), layer, torch.optim.AdamW(layer.parameters()))
    except TypeError as error:
        print(f"expected a boosted optimizer, got {error!r}")
        return True
    print("expected a boosted optimizer, and got one")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=1)
