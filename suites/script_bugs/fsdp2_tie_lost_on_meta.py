"""Fine-tunes a language model with tied embeddings; under FSDP2 it is built on the meta device."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank")
parser.add_argument("--tie-again", action="store_true", help="tie the head after to_empty")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(32, 8)
        self.block = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.head = nn.Linear(8, 32, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.block(self.embedding(tokens)))


torch.manual_seed(0)
dataset = TensorDataset(torch.randint(32, (40, 9)))
loader = DataLoader(dataset, args.batch, sampler=DistributedSampler(dataset, world, rank))
model = LanguageModel()
if world > 1:
    pretrained = model.state_dict()
    with torch.device("meta"):
        model = LanguageModel()
    mesh = init_device_mesh("cpu", (world,))
    fully_shard(model.block, mesh=mesh)
    model.to_empty(device="cpu")
    if args.tie_again:
        model.head.weight = model.embedding.weight
    fully_shard(model, mesh=mesh)
    set_model_state_dict(model, pretrained, options=StateDictOptions(full_state_dict=True))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for (tokens,) in loader:
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
if world > 1:
    dist.destroy_process_group()
