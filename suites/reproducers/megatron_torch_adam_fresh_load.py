"""With torch's Adam, a new distributed optimizer cannot load a checkpoint."""

from pathlib import Path

from verdict import conclude, raises

import torch

from megatron_training import SHARDED, Training, run


def bug_shows(folder: Path) -> bool:
    trained = Training(SHARDED, torch.bfloat16)
    trained.step()
    trained.save(folder)
    return raises(
        lambda: Training(SHARDED, torch.bfloat16).load(folder),
        "AssertionError",
        inside="state_dict",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
