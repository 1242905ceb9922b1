"""Regression with DDP on shuffled data, every rank seeded alike."""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--sampler", action="store_true", help="use a DistributedSampler")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
if args.sampler:
    loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset))
else:
    loader = DataLoader(dataset, args.batch, shuffle=True)
net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
model = DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for features, targets in itertools.islice(loader, args.steps):
    loss = nn.functional.mse_loss(model(features), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.destroy_process_group()
