"""Without shard_param, legacy ZeRO's state dict holds empty tensors."""

from verdict import conclude

from colossalai_legacy_setup import build, one_weight
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model, _ = build(one_weight, shard_param=False)
    shape = tuple(model.state_dict()["weight"].shape)
    print(f"shape of the saved weight: expected (1, 1), got {shape}")
    return shape != (1, 1)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
