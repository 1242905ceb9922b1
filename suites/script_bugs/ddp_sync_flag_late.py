"""Regression with DDP and gradient accumulation, reducing only on a step's last micro-batch."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank and micro-batch")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument(
    "--set-sync", choices=["before-forward", "before-backward"], default="before-forward"
)
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(64, 10)
targets = torch.tanh(inputs @ torch.randn(10, 3))
net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
model = DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for step in range(args.steps):
    for micro in range(args.accumulate):
        start = ((step * args.accumulate + micro) * world + rank) * args.batch
        rows = slice(start, start + args.batch)
        last = micro == args.accumulate - 1
        if world > 1 and args.set_sync == "before-forward":
            model.require_backward_grad_sync = last
        loss = nn.functional.mse_loss(model(inputs[rows]), targets[rows]) / args.accumulate
        if world > 1 and args.set_sync == "before-backward":
            model.require_backward_grad_sync = last
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()

flat = torch.cat([p.detach().flatten() for p in net.parameters()]).double()
if rank == 0:
    checksum = flat @ torch.arange(len(flat)).double().cos()
    print(f"final: norm {flat.norm():.6f} checksum {checksum:.6f}")
if world > 1:
    dist.destroy_process_group()
