"""The two-rank DDP step that every launcher of the benchmark runs."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def ddp_step() -> None:
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()


def join_and_step(rank: int, world_size: int, port: int) -> None:
    from harness import launch

    launch(rank, world_size, port, backend="gloo")
    ddp_step()
    dist.destroy_process_group()
