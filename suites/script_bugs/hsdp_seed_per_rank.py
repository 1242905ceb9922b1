"""Regression with FSDP2 on a mesh of two replicas, each rank with a random stream of its own."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--seed-ranks", choices=["before-model", "after-model"], default="after-model")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset, world, rank))
if args.seed_ranks == "before-model":
    torch.manual_seed(100 + rank)
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
torch.manual_seed(100 + rank)
if world > 1:
    mesh = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("replicate", "shard"))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for features, targets in loader:
    loss = nn.functional.mse_loss(model(features), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.destroy_process_group()
