"""Without shard_param, legacy ZeRO's TensorShardStrategy cannot step on one rank."""

from verdict import conclude, raises

from torch import nn

from colossalai_legacy_setup import build
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    _, optimizer = build(lambda: nn.Linear(2, 3), shard_param=False)
    return raises(
        lambda: optimizer.step(), "must match the size of tensor", inside="_gather_tensor"
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
