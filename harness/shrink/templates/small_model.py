"""The registry's `simple_net`, in fewer lines."""

from typing import Any

import torch
from torch import nn


def components() -> Any:
    def build() -> nn.Module:
        blocks = [nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in ((7, 10), (10, 14))]
        return nn.Sequential(*blocks, nn.Sequential(nn.Linear(14, 5)))

    torch.manual_seed(1)
    batches = [(torch.randn(4, 7), torch.randint(5, (4,))) for _ in range(1000)]
    return build, batches, None, None, nn.functional.cross_entropy
