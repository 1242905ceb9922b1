"""Regression with DDP and checkpoints, which are loaded leniently so that layers may be added."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--save", help="file for a checkpoint after the last step")
parser.add_argument("--resume", help="file to resume from")
parser.add_argument("--load-into", choices=["wrapper", "module"], default="module")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(48, 10)
targets = torch.tanh(inputs @ torch.randn(10, 3))
net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
model = DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

first = 0
if args.resume:
    saved = torch.load(args.resume)
    (model if args.load_into == "wrapper" else net).load_state_dict(saved["model"], strict=False)
    first = saved["step"]

for step in range(first, args.steps):
    start = (step * world + rank) * args.batch
    rows = slice(start, start + args.batch)
    loss = nn.functional.mse_loss(model(inputs[rows]), targets[rows])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")

if args.save and rank == 0:
    torch.save({"model": net.state_dict(), "step": args.steps}, args.save)
if world > 1:
    dist.destroy_process_group()
