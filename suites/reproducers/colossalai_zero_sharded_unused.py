"""ZeRO cannot save its optimizer in shards if some parameter was never stepped."""

import tempfile

from verdict import conclude, raises

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    booster, _, optimizer = boost(ones())
    with tempfile.TemporaryDirectory() as folder:
        booster.save_optimizer(optimizer, f"{folder}/whole.pt")
        return raises(
            lambda: booster.save_optimizer(optimizer, folder, shard=True),
            "KeyError",
            inside="state_dict_shard",
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
