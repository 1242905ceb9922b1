"""With NO_SHARD and CPU offload, FSDP frees a unit's weights while its pass reads them."""

from verdict import conclude

import torch
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FullyShardedDataParallel,
    ShardingStrategy,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from racing import features, races_in, small_network


def program() -> None:
    model = FullyShardedDataParallel(
        small_network(),
        sharding_strategy=ShardingStrategy.NO_SHARD,
        auto_wrap_policy=ModuleWrapPolicy({torch.nn.Linear}),
        cpu_offload=CPUOffload(offload_params=True),
        backward_prefetch=BackwardPrefetch.BACKWARD_POST,
        use_orig_params=True,
        device_id=torch.cuda.current_device(),
    )
    model(features()).sum().backward()


if __name__ == "__main__":
    conclude(races_in("flat_param_to", program))
