"""With torch's Adam, the distributed optimizer cannot load a fully reshardable checkpoint."""

from pathlib import Path

from verdict import conclude, raises

import torch

from megatron_training import SHARDED, Training, run


def bug_shows(folder: Path) -> bool:
    trained = Training(SHARDED, torch.bfloat16)
    trained.step()
    trained.save(folder, "fully_reshardable")
    return raises(lambda: trained.load(folder, "fully_reshardable"), "KeyError: 'step'")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
