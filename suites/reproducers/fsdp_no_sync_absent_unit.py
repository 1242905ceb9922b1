"""FSDP never reduces a unit that the last pass of an accumulation leaves out."""

from pathlib import Path
from typing import Any

from verdict import conclude, raises

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from torch_ranks import TwoLayers, differs, run


def first_layers_gradient(rank: int, strategy: ShardingStrategy) -> Any:
    model = FullyShardedDataParallel(
        TwoLayers(),
        sharding_strategy=strategy,
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
        device_id=torch.device("cpu"),
    )
    with model.no_sync():
        model(1.0 + 2 * rank, [0]).backward()
    model(1.0, [1]).backward()
    return next(model.parameters()).grad


def bug_shows(rank: int, folder: Path) -> bool:
    unsharded = first_layers_gradient(rank, ShardingStrategy.NO_SHARD)
    wrong = differs("the mean of 1 and 3", unsharded, torch.tensor([2.0]))
    sharded = ShardingStrategy.FULL_SHARD
    return (
        raises(
            lambda: first_layers_gradient(rank, sharded),
            "All sharded parameters that received a gradient",
        )
        or wrong
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
