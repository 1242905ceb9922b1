"""With one rank to a shard group, HYBRID_SHARD never reduces gradients between replicas."""

from pathlib import Path

from verdict import conclude

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from torch_ranks import differs, run


def bug_shows(rank: int, folder: Path) -> bool:
    model = FullyShardedDataParallel(
        torch.nn.Linear(1, 1, bias=False),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")),
        device_id=torch.device("cpu"),
    )
    model(torch.full((1, 1), 1.0 + 2 * rank)).sum().backward()
    gradient = next(model.parameters()).grad
    assert gradient is not None
    return differs("the mean of 1 and 3", gradient, torch.tensor([2.0]))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
