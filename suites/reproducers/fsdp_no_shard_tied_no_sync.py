"""With NO_SHARD and mixed precision, FSDP cannot accumulate tied weights under no_sync."""

from pathlib import Path

from verdict import conclude, raises

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    second.weight = first.weight
    model = FullyShardedDataParallel(
        torch.nn.Sequential(first, second),
        sharding_strategy=ShardingStrategy.NO_SHARD,
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
        use_orig_params=True,
        device_id=torch.device("cpu"),
    )

    def accumulate() -> None:
        with model.no_sync():
            model(torch.ones(1, 2)).sum().backward()
        model(torch.ones(1, 2)).sum().backward()

    return raises(accumulate, "assign a gradient with dtype", inside="_use_sharded_grad_views")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
