"""Trains the decoder of an autoencoder with DDP, behind a frozen encoder."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--call", choices=["wrapper", "module"], default="wrapper")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(12, 4).requires_grad_(False)
        self.decoder = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 12))

    def reconstruct(self, images: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.encoder(images))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.reconstruct(images)


torch.manual_seed(0)
dataset = TensorDataset(torch.randn(40, 12))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset, world, rank))
net = Autoencoder()
model = DistributedDataParallel(net) if world > 1 else net
optimizer = torch.optim.AdamW(net.decoder.parameters(), lr=0.01)

for (images,) in loader:
    output = model(images) if args.call == "wrapper" else net.reconstruct(images)
    loss = nn.functional.mse_loss(output, images)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.destroy_process_group()
