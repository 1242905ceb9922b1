"""Regression with FSDP1, AdamW and gradient clipping."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--clip-with", choices=["utils", "fsdp"], default="utils")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset, world, rank))
net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
model = FullyShardedDataParallel(net, device_id=torch.device("cpu")) if world > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for features, targets in loader:
    loss = nn.functional.mse_loss(model(features), targets)
    loss.backward()
    if isinstance(model, FullyShardedDataParallel) and args.clip_with == "fsdp":
        model.clip_grad_norm_(0.25)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.destroy_process_group()
