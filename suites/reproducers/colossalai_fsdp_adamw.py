"""TorchFSDPPlugin cannot boost the AdamW of recent torch releases."""

from verdict import conclude, raises

import torch
from torch import nn

from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import boost


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.booster.plugin import TorchFSDPPlugin

    layer = nn.Linear(2, 1)
    return raises(
        lambda: boost(TorchFSDPPlugin(), layer, torch.optim.AdamW(layer.parameters())),
        "unexpected keyword argument 'decoupled_weight_decay'",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
