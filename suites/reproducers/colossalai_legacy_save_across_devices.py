"""Legacy ZeRO cannot save weights of which some lie on the CPU. Needs a GPU."""

from verdict import conclude, raises

import torch

from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.legacy.zero import BucketTensorShardStrategy
    from colossalai.legacy.zero.sharded_param import ShardedTensor

    # As CPU and auto placement leave them, and as ShardedModelV2.state_dict passes them on.
    weights = [ShardedTensor(torch.ones(2, device=device)) for device in ("cuda", "cpu")]
    strategy = BucketTensorShardStrategy()
    strategy.shard(weights)
    return raises(
        lambda: strategy.gather(weights),
        "to be on the same device",
        inside="_flatten_dense_tensors",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
