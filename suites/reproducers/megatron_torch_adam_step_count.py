"""With torch's Adam, the distributed optimizer's step count is wrong after a load."""

from pathlib import Path

from verdict import conclude

import torch

from megatron_training import SHARDED, Training, differs, run


def bug_shows(folder: Path) -> bool:
    def count() -> float:
        return float(next(iter(training.optimizer.optimizer.state.values()))["step"])

    training = Training(SHARDED, torch.bfloat16)
    training.step()
    training.save(folder)
    training.step()
    training.load(folder)
    is_lost = differs("the loaded count", loaded := count(), 1)
    training.step()
    return differs("steps counted in one step", count() - loaded, 1) or is_lost


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
