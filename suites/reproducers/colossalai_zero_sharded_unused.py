"""ZeRO cannot save its optimizer in shards if some parameter was never stepped."""

import tempfile

from colossalai_on_cpu import raises, run
from colossalai_zero_setup import boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    booster, _, optimizer = boost(ones())
    with tempfile.TemporaryDirectory() as folder:
        booster.save_optimizer(optimizer, f"{folder}/whole.pt")
        return raises(lambda: booster.save_optimizer(optimizer, folder, shard=True), KeyError)


if __name__ == "__main__":
    run(bug_shows, world_size=1)
