"""Trains a model of many tiny tensors for ten steps, alone or under DDP."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

WIDTH, BATCH, STEPS = 8, 8, 10


class Residual(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + 0.1 * super().forward(inputs).tanh()


def main(tensors: int) -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(*(Residual(WIDTH, WIDTH) for _ in range(tensors // 2)))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in torch.randn(STEPS, BATCH, WIDTH):
        model(batch[rank::ranks]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
