"""Regression with FSDP1 and AdamW; rank 0 writes the checkpoint, and every rank reads it."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--save", help="file for a checkpoint after the last step")
parser.add_argument("--resume", help="file to resume from")
parser.add_argument("--gather-optimizer", action="store_true", help="save all ranks' moments")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
inputs = torch.randn(48, 10)
targets = torch.tanh(inputs @ torch.randn(10, 3))
net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
model = FSDP(net, device_id=torch.device("cpu")) if world > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

first = 0
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    moments, first = saved["optimizer"], saved["step"]
    if args.gather_optimizer:
        moments = FSDP.optim_state_dict_to_load(model, optimizer, moments)
    optimizer.load_state_dict(moments)

for step in range(first, args.steps):
    start = (step * world + rank) * args.batch
    rows = slice(start, start + args.batch)
    loss = nn.functional.mse_loss(model(inputs[rows]), targets[rows])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")

if args.save:
    weights, moments = model.state_dict(), optimizer.state_dict()
    if args.gather_optimizer:
        moments = FSDP.optim_state_dict(model, optimizer)
    if rank == 0:
        torch.save({"model": weights, "optimizer": moments, "step": args.steps}, args.save)
if world > 1:
    dist.destroy_process_group()
