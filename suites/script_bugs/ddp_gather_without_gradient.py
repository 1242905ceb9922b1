"""Trains two towers with DDP and a contrastive loss over the pairs of all ranks."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="pairs per rank")
parser.add_argument("--differentiable", action="store_true", help="send gradients back to ranks")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.text = nn.Linear(12, 6), nn.Linear(10, 6)

    def forward(self, images: torch.Tensor, texts: torch.Tensor) -> list[torch.Tensor]:
        return [nn.functional.normalize(x) for x in (self.image(images), self.text(texts))]


def gather(local: torch.Tensor) -> torch.Tensor:
    if world == 1:
        return local
    if args.differentiable:
        return torch.cat(torch.distributed.nn.all_gather(local))
    parts = [torch.empty_like(local) for _ in range(world)]
    dist.all_gather(parts, local.detach())
    return torch.cat([*parts[:rank], local, *parts[rank + 1 :]])


torch.manual_seed(0)
dataset = TensorDataset(torch.randn(40, 12), torch.randn(40, 10))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset, world, rank))
model = DistributedDataParallel(Towers()) if world > 1 else Towers()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for pairs in loader:
    images, texts = map(gather, model(*pairs))
    loss = nn.functional.cross_entropy(10 * images @ texts.T, torch.arange(len(images)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.destroy_process_group()
