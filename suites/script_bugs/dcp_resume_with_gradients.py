"""Regression with FSDP2 and distributed checkpoints, with a trial pass to see that a batch fits."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--save", help="folder for a checkpoint after the last step")
parser.add_argument("--resume", help="folder to resume from")
parser.add_argument("--clear-trial", action="store_true", help="drop the trial's gradients at once")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
inputs = torch.randn(64, 10)
targets = torch.tanh(inputs @ torch.randn(10, 3))
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
if world > 1:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (world,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

model(torch.zeros(args.batch, 10)).sum().backward()
if args.clear_trial:
    optimizer.zero_grad()

first = 0
if args.resume:
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": 0}
    dcp.load(state, checkpoint_id=args.resume)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    first = state["step"]

for step in range(first, args.steps):
    start = (step * world + rank) * args.batch
    rows = slice(start, start + args.batch)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
    optimizer.step()

if args.save:
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": args.steps}, checkpoint_id=args.save)

whole = [p.full_tensor() if world > 1 else p for p in model.parameters()]
flat = torch.cat([w.detach().flatten() for w in whole]).double()
if rank == 0:
    checksum = flat @ torch.arange(len(flat)).double().cos()
    print(f"final: norm {flat.norm():.6f} checksum {checksum:.6f}")
if world > 1:
    dist.destroy_process_group()
