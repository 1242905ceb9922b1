"""An optimizer that was saved under expert parallelism cannot be loaded without it."""

from pathlib import Path

from verdict import conclude, raises

import torch

from megatron_training import EXPERTS, Training, run


def bug_shows(folder: Path) -> bool:
    trained = Training(dtype=torch.bfloat16, expert_model_parallel_size=2, **EXPERTS)
    trained.step()
    trained.save(folder, "fully_reshardable")
    whole = Training(dtype=torch.bfloat16, **EXPERTS)
    return raises(lambda: whole.load(folder, "fully_reshardable"), "KeyError: 'pre_wd_mult'")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
