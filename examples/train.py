"""A small training script to try `shardcheck compare` on. It has a common bug, and --fixed.

    shardcheck compare --baseline 'python examples/train.py --batch 16' -- \\
        torchrun --nproc-per-node 2 examples/train.py --batch 2 --accumulate 4
"""

import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=16, help="samples in a micro-batch of one rank")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--fixed", action="store_true", help="divide by the accumulation steps")
args = parser.parse_args()

torch.manual_seed(0)
features = torch.randn(320, 10)
data = TensorDataset(features, features[:, :3].argmax(1))
model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 3))
sampler = None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
loader = DataLoader(data, args.batch, shuffle=sampler is None, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for number, (inputs, labels) in enumerate(loader, 1):
    loss = nn.functional.cross_entropy(model(inputs), labels)
    (loss / args.accumulate if args.fixed else loss).backward()
    if number % args.accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
print(f"the last loss: {loss.item():.3f}")
if "RANK" in os.environ:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
