"""Without shard_param, legacy ZeRO's TensorShardStrategy cannot step on one rank."""

from colossalai_legacy_setup import build
from colossalai_on_cpu import run
from torch import nn


def bug_shows(rank: int, world_size: int) -> bool:
    _, optimizer = build(lambda: nn.Linear(2, 3), shard_param=False)
    try:
        optimizer.step()
    except RuntimeError as error:
        print(f"expected a step, got {error!r}")
        return True
    print("expected a step, and got one")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=1)
