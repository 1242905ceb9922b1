"""Regression with FSDP1 and AdamW, which is to decay the matrices and nothing else."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--group", choices=["before-wrap", "after-wrap"], default="after-wrap")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")


def decay_groups(module: nn.Module) -> list[dict]:
    return [
        {"params": [p for p in module.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in module.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]


torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset, world, rank))
model: nn.Module = nn.Sequential(nn.Linear(10, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))
groups = decay_groups(model)
if world > 1:
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
if args.group == "after-wrap":
    groups = decay_groups(model)
optimizer = torch.optim.AdamW(groups, lr=0.01)

for features, targets in loader:
    loss = nn.functional.mse_loss(model(features), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.destroy_process_group()
