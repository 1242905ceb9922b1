"""PREMUL_SUM of bf16 tensors gives zeros for a factor that is a power of two. Needs two GPUs."""

from pathlib import Path

from verdict import conclude

import torch
import torch.distributed as dist

from launching import join_group, on_ranks


def bug_shows(rank: int, world_size: int, folder: Path) -> bool:
    torch.cuda.set_device(rank)
    join_group("nccl", rank, world_size, folder)
    values = torch.ones(1, dtype=torch.bfloat16, device="cuda")
    dist.all_reduce(values, dist._make_nccl_premul_sum(0.5))
    print(f"(1 + 1) / 2: expected 1.0, got {values.item()}")
    return values.item() != 1


if __name__ == "__main__":
    conclude(on_ranks(bug_shows, 2))
