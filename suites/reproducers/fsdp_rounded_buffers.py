"""With bf16 for all three of MixedPrecision's dtypes, rotary frequencies are rounded."""

from pathlib import Path

from verdict import conclude

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

from rotary_buffer import Rotary, angle_is_wrong
from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    half = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    cpu = torch.device("cpu")
    return angle_is_wrong(FullyShardedDataParallel(Rotary(), mixed_precision=half, device_id=cpu))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
