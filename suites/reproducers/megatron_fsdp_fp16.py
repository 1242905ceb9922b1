"""In fp16, Megatron-FSDP unscales the gradients of empty shards, which have none."""

from pathlib import Path

from verdict import conclude, raises

import torch

from megatron_training import Training, fsdp, run


def bug_shows(folder: Path) -> bool:
    return raises(
        Training(fsdp(), torch.float16).step,
        "no attribute 'data'",
        inside="_collect_main_grad_data_for_unscaling",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
