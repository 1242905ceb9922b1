"""Regression with Lightning Fabric, a warm-up and decay of the rate, and checkpoints."""

import argparse

import lightning as L
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--save", help="file for a checkpoint after the last step")
parser.add_argument("--resume", help="file to resume from")
parser.add_argument("--keep-schedule", action="store_true", help="put it in the checkpoint")
args = parser.parse_args()

fabric = L.Fabric(accelerator="cpu", devices=args.devices)
fabric.launch()
fabric.seed_everything(0)
inputs = torch.randn(64, 10)
targets = torch.tanh(inputs @ torch.randn(10, 3))
net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
adamw = torch.optim.AdamW(net.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.LambdaLR(adamw, lambda n: min((n + 1) / 3, (9 - n) / 7))
model, optimizer = fabric.setup(net, adamw)

state = {"model": model, "optimizer": optimizer, "step": 0}
if args.keep_schedule:
    state["schedule"] = schedule
if args.resume:
    fabric.load(args.resume, state)

for step in range(state["step"], args.steps):
    start = (step * fabric.world_size + fabric.global_rank) * args.batch
    rows = slice(start, start + args.batch)
    loss = nn.functional.mse_loss(model(inputs[rows]), targets[rows])
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    state["step"] = step + 1
    fabric.print(f"loss {loss.item():.6f} next rate {schedule.get_last_lr()[0]:.5f}")

if args.save:
    fabric.save(args.save, state)
