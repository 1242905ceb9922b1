"""With NO_SHARD, a unit that is recomputed twice adds to a gradient while it is all-reduced."""

from verdict import conclude

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

from racing import features, races_in


class Twice(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, hidden: Tensor) -> Tensor:
        for _ in range(2):
            hidden = checkpoint(self.layer, hidden, use_reentrant=True)
        return hidden


def program() -> None:
    model = FullyShardedDataParallel(
        Twice(),
        sharding_strategy=ShardingStrategy.NO_SHARD,
        auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
        device_id=torch.cuda.current_device(),
    )
    model(features().requires_grad_()).sum().backward()


if __name__ == "__main__":
    conclude(races_in("_reduce_grad_no_shard", program))
