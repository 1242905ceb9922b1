"""A pipeline's stages greet each other with eight bytes, and expect four. gloo aborts on that."""

from pathlib import Path
from typing import Any
from unittest import mock

from verdict import conclude

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from launching import end_with_bug
from torch_ranks import run


def bug_shows(rank: int, folder: Path) -> bool:
    exchange = dist.batch_isend_irecv

    def if_sizes_match(operations: list[Any]) -> Any:
        if len(sizes := sorted({each.tensor.nbytes for each in operations})) > 1:
            print(f"rank {rank}: expected messages of one size, got {sizes} bytes")
            end_with_bug()  # before the abort
        return exchange(operations)

    row = torch.ones(1, 2)
    stage = PipelineStage(torch.nn.Linear(2, 2), rank, 2, torch.device("cpu"), input_args=(row,))
    schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    with mock.patch.object(dist, "batch_isend_irecv", if_sizes_match):
        schedule.step(*[torch.ones(2, 2)] * (rank == 0), target=torch.ones(2, 2))
    print(f"rank {rank}: expected messages of one size, and got those")
    return False


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
