"""With one rank to a shard group, HYBRID_SHARD cannot save the state of flat parameters."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    model = FullyShardedDataParallel(
        torch.nn.Linear(1, 1, bias=False),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")),
        device_id=torch.device("cpu"),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 1)).sum().backward()
    optimizer.step()
    return raises(
        lambda: get_optimizer_state_dict(model, optimizer), "Global rank 0 is not part of group"
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
