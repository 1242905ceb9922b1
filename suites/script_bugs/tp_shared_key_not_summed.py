"""Trains a model with latent attention, whose heads are split over ranks by a DTensor plan."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--sum-shared-key", action="store_true", help="its gradient, over all heads")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
mesh = init_device_mesh("cpu", (world,), mesh_dim_names=("tp",)) if world > 1 else None
VOCAB, DIM, HEADS, LATENT, CONTENT, ROTARY = 64, 32, 4, 12, 8, 4


def rotate(x: torch.Tensor) -> torch.Tensor:
    angles = torch.outer(torch.arange(x.size(1)), 100 ** -torch.linspace(0, 0.5, ROTARY // 2))
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class LatentAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq = nn.Linear(DIM, HEADS * (CONTENT + ROTARY), bias=False)
        self.wkv_a = nn.Linear(DIM, LATENT + ROTARY, bias=False)
        self.kv_norm = nn.RMSNorm(LATENT)
        self.wkv_b = nn.Linear(LATENT, HEADS * 2 * CONTENT, bias=False)
        self.wo = nn.Linear(HEADS * CONTENT, DIM, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q = self.wq(x).unflatten(-1, (-1, CONTENT + ROTARY))
        q = torch.cat([q[..., :CONTENT], rotate(q[..., CONTENT:])], dim=-1)
        latent, shared_key = self.wkv_a(x).split([LATENT, ROTARY], dim=-1)
        if mesh is not None and args.sum_shared_key:
            shared_key = DTensor.from_local(shared_key.contiguous(), mesh, [Replicate()])
            shared_key = shared_key.to_local(grad_placements=[Partial()])
        k, v = self.wkv_b(self.kv_norm(latent)).unflatten(-1, (-1, 2 * CONTENT)).chunk(2, dim=-1)
        k = torch.cat([k, rotate(shared_key[:, :, None]).expand(-1, -1, k.size(2), -1)], dim=-1)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(DIM), LatentAttention()
        self.ffn_norm = nn.RMSNorm(DIM)
        self.w1, self.w2 = nn.Linear(DIM, 64, bias=False), nn.Linear(64, DIM, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.w2(F.silu(self.w1(self.ffn_norm(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCAB, DIM)
        self.layers = nn.Sequential(Block(), Block())
        self.output = nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.output(self.layers(self.tok_embeddings(tokens)))


torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randint(VOCAB, (40, 17))), batch_size=8)
model = Transformer()
if mesh is not None:
    for block in model.layers:
        plan = {
            "attention.wq": ColwiseParallel(),
            "attention.wkv_b": ColwiseParallel(),
            "attention.wo": RowwiseParallel(),
            "w1": ColwiseParallel(),
            "w2": RowwiseParallel(),
        }
        parallelize_module(block, mesh, plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for (tokens,) in loader:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
