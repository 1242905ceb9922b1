"""Regression with Accelerate, AdamW, accumulation, clipping and a warm-up and cosine schedule."""

import argparse
import math

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank and micro-batch")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--warmup", type=int, default=2)
parser.add_argument(
    "--stretch-schedule", action="store_true", help="multiply its length by the ranks"
)
args = parser.parse_args()

accelerator = Accelerator(
    cpu=True,
    gradient_accumulation_steps=args.accumulate,
    dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
)
set_seed(0)
inputs = torch.randn(32, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, batch_size=args.batch, shuffle=True)
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, betas=(0.9, 0.95), weight_decay=0.1)

stretch = accelerator.num_processes if args.stretch_schedule else 1
warmup, total = args.warmup * stretch, args.steps * stretch


def rate(step: int) -> float:
    if step < warmup:
        return 0.1 + 0.9 * step / warmup
    return 0.55 + 0.45 * math.cos(math.pi * min(1, (step - warmup) / (total - warmup)))


schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

step = 0
while step < args.steps:
    for features, targets in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(features), targets)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            accelerator.print(
                f"step {step} loss {loss.item():.4f} next rate {schedule.get_last_lr()[0]:.5f}"
            )
        if step == args.steps:
            break

flat = torch.cat([p.detach().flatten() for p in model.parameters()]).double()
checksum = flat @ torch.arange(len(flat)).double().cos()
accelerator.print(f"final: norm {flat.norm():.6f} checksum {checksum:.6f}")
accelerator.end_training()
