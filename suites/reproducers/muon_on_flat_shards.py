"""FSDP gives the optimizer flat shards, so one that keeps Muon for matrices finds none.

DeepSpeed's and ColossalAI's ZeRO do the same to the optimizer that they are handed.
"""

from pathlib import Path

from verdict import conclude

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from torch_ranks import differs, run


def step(model: nn.Module) -> None:
    for weight in model.parameters():
        optimizer = (torch.optim.Muon if weight.ndim == 2 else torch.optim.AdamW)([weight], lr=0.1)
        model(torch.eye(2)).square().sum().backward()
        optimizer.step()


def layer() -> nn.Linear:
    torch.manual_seed(0)
    return nn.Linear(2, 2, bias=False)


def bug_shows(rank: int, folder: Path) -> bool:
    plain, inner = layer(), layer()
    sharded = FullyShardedDataParallel(inner, use_orig_params=True, device_id=torch.device("cpu"))
    step(plain)
    step(sharded)
    with FullyShardedDataParallel.summon_full_params(sharded):
        return differs("weights after a step", inner.weight.detach(), plain.weight.detach())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
