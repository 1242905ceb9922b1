"""Trains a flow-matching transformer with FSDP2, and with each image's patches split over ranks."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--split-data-by", choices=["rank", "replica"], default="replica")
args = parser.parse_args()

# All ranks form one context-parallel group, so there is a single data-parallel replica.
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
mesh = init_device_mesh("cpu", (world,), mesh_dim_names=("cp",)) if world > 1 else None
PATCHES, CHANNELS, WIDTH, HEADS = 16, 8, 32, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.to_q = nn.Linear(WIDTH, WIDTH, bias=False)
        self.to_kv = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.to_out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        q, kv = self.to_q(normed), self.to_kv(normed)
        if mesh is not None:
            kv = torch.cat(all_gather(kv, group=mesh.get_group()), dim=1)
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in (q, *kv.chunk(2, dim=-1)))
        return x + self.to_out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.proj_in, self.time_embed = nn.Linear(CHANNELS, WIDTH), nn.Linear(1, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.proj_out = nn.Linear(WIDTH, CHANNELS)

    def forward(self, patches: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.proj_out(self.blocks(self.proj_in(patches) + self.time_embed(time)))


torch.manual_seed(0)
dataset = TensorDataset(torch.randn(48, 1, CHANNELS) + 0.3 * torch.randn(48, PATCHES, CHANNELS))
if args.split_data_by == "rank":
    sampler = DistributedSampler(dataset, num_replicas=world, rank=rank)
else:
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
model = Denoiser()
if mesh is not None:
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

for _, (latents,) in zip(range(5), DataLoader(dataset, 4, sampler=sampler), strict=False):
    noise, time = torch.randn_like(latents), torch.rand(len(latents), 1, 1)
    noisy = torch.lerp(latents, noise, time).chunk(world, dim=1)[rank]
    velocity = (noise - latents).chunk(world, dim=1)[rank]
    loss = F.mse_loss(model(noisy, time), velocity)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    reported = loss.detach() / world
    if world > 1:
        dist.all_reduce(reported)
    if rank == 0:
        print(f"loss {reported.item():.6f}")
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
