"""Regression with Accelerate on GPUs, with FSDP1's flat parameters if asked."""

import argparse

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--model-first", action="store_true", help="prepare it, then make an optimizer")
args = parser.parse_args()

plugin = FullyShardedDataParallelPlugin(use_orig_params=False) if args.fsdp else None
accelerator = Accelerator(fsdp_plugin=plugin)
torch.manual_seed(0)
inputs = torch.randn(48, 10)
dataset = TensorDataset(inputs, torch.tanh(inputs @ torch.randn(10, 3)))
loader = DataLoader(dataset, args.batch)
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))
if args.model_first:
    model = accelerator.prepare(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer, loader = accelerator.prepare(optimizer, loader)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for features, targets in loader:
    loss = nn.functional.mse_loss(model(features), targets)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.6f}")
accelerator.end_training()
