"""Under TorchFSDPPlugin, clip_grad_by_norm clips each rank's shard by its own norm."""

from verdict import conclude

import torch
from torch import nn

from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import boost


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.booster.plugin import TorchFSDPPlugin

    layer = nn.Linear(4, 1, bias=False)
    _, model, optimizer = boost(TorchFSDPPlugin(), layer, torch.optim.SGD(layer.parameters()))
    optimizer.backward(model(torch.ones(4)).sum())
    actual = optimizer.clip_grad_by_norm(1.0).item()
    print(f"norm of four ones on rank {rank}: expected 2.0, got {actual}")
    return actual != 2.0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
