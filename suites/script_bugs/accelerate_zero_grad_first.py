"""Regression with Accelerate and gradient accumulation."""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank and micro-batch")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--zero-grad", choices=["first", "last"], default="first")
args = parser.parse_args()

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.accumulate)
torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, args.batch, shuffle=True)
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for features, targets in loader:
    with accelerator.accumulate(model):
        if args.zero_grad == "first":
            optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), targets)
        accelerator.backward(loss)
        optimizer.step()
        if args.zero_grad == "last":
            optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.6f}")
accelerator.end_training()
