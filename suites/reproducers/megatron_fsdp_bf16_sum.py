"""Megatron-FSDP of Megatron-Core 0.15 sums bf16 gradients over the ranks."""

from pathlib import Path

from verdict import conclude

import torch

from megatron_training import Training, differs, fsdp, run


def bug_shows(folder: Path) -> bool:
    sharded, whole = (Training(ddp, torch.bfloat16).step() for ddp in (fsdp(), {}))
    return differs("the gradient's norm", sharded, whole)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
