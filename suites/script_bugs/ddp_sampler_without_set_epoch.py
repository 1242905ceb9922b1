"""Classifies small images with DDP, Nesterov SGD and a step schedule, reshuffling each epoch."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--set-epoch", action="store_true", help="tell the distributed sampler the epoch"
)
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(args.seed)
images = torch.randn(24, 3, 6, 6)
dataset = TensorDataset(images, images.mean((2, 3)).argmax(1))
if world > 1:
    sampler = DistributedSampler(dataset, seed=args.seed)
else:
    sampler = RandomSampler(dataset, generator=torch.Generator())
loader = DataLoader(dataset, batch_size=args.batch, sampler=sampler)

net = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Flatten(), nn.Linear(64, 3)
)
model = DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.SGD(
    model.parameters(), lr=0.05, momentum=0.9, nesterov=True, weight_decay=1e-4
)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)

for epoch in range(args.epochs):
    if world == 1:
        sampler.generator.manual_seed(args.seed + epoch)
    elif args.set_epoch:
        sampler.set_epoch(epoch)
    for batch, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
    schedule.step()

flat = torch.cat([p.detach().flatten() for p in net.parameters()]).double()
if rank == 0:
    checksum = flat @ torch.arange(len(flat)).double().cos()
    print(f"final: norm {flat.norm():.6f} checksum {checksum:.6f}")
if world > 1:
    dist.destroy_process_group()
