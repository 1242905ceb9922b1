"""Under NO_SHARD, state_dict fails after a step if the root unit holds only frozen weights."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import CustomPolicy

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    frozen, trained = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
    model = FullyShardedDataParallel(
        nn.Sequential(frozen, trained),
        sharding_strategy=ShardingStrategy.NO_SHARD,
        auto_wrap_policy=CustomPolicy(lambda module: module is trained),
        use_orig_params=True,
        device_id=torch.device("cpu"),
    )
    model(torch.ones(2)).sum().backward()
    return raises(model.state_dict, "FSDP assumes")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
