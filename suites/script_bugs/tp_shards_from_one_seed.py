"""Trains a classifier from scratch; each tensor-parallel rank draws its own shards."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--shard-seed", choices=["shared", "by-rank"], default="by-rank")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
shard_rng = torch.Generator().manual_seed(100 + (rank if args.shard_seed == "by-rank" else 0))


class AllReduce(torch.autograd.Function):
    """Sums over the ranks in one of the two passes, and does nothing in the other."""

    @staticmethod
    def forward(ctx, tensor, in_forward):
        ctx.in_forward = in_forward
        tensor = tensor.clone()
        if in_forward and world > 1:
            dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if not ctx.in_forward and world > 1:
            dist.all_reduce(gradient)
        return gradient, None


class ColumnParallelLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs // world, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs // world))
        nn.init.normal_(self.weight, std=inputs**-0.5, generator=shard_rng)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(AllReduce.apply(x, False), self.weight, self.bias)


class RowParallelLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs // world))
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.normal_(self.weight, std=inputs**-0.5, generator=shard_rng)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return AllReduce.apply(F.linear(x, self.weight), True) + self.bias


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.up, self.down = ColumnParallelLinear(32, 64), RowParallelLinear(64, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(80, 20), torch.randint(10, (80,))), 16, shuffle=True)
model = nn.Sequential(nn.Linear(20, 32), Block(), Block(), nn.Linear(32, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

for features, labels in loader:
    loss = F.cross_entropy(model(features), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
