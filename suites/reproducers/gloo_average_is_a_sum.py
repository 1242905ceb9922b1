"""On gloo, a reduce-scatter that is asked for the mean gives the sum. FSDP2 asks for the mean."""

from pathlib import Path

from verdict import conclude

import torch
import torch.distributed as dist

from torch_ranks import differs, run


def bug_shows(rank: int, folder: Path) -> bool:
    shard = torch.zeros(1)
    dist.reduce_scatter_tensor(shard, torch.ones(2), dist.ReduceOp.AVG)
    return differs("the mean of two ones", shard, torch.ones(1))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
