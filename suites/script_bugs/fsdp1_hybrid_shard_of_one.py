"""Regression with FSDP1's hybrid sharding; --shard-size ranks share one copy of the model."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--shard-size", type=int, default=2)
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
inputs = torch.randn(64, 10)
targets = torch.tanh(inputs @ torch.randn(10, 3))
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
if world > 1:
    dist.init_process_group("gloo")
    shape = (world // args.shard_size, args.shard_size)
    model = FullyShardedDataParallel(
        model,
        device_mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for step in range(args.steps):
    start = (step * world + rank) * args.batch
    rows = slice(start, start + args.batch)
    nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
    optimizer.step()
    optimizer.zero_grad()

with FullyShardedDataParallel.summon_full_params(model):
    flat = torch.cat([p.detach().flatten() for p in model.parameters()]).double()
if rank == 0:
    checksum = flat @ torch.arange(len(flat)).double().cos()
    print(f"final: norm {flat.norm():.6f} checksum {checksum:.6f}")
if world > 1:
    dist.destroy_process_group()
