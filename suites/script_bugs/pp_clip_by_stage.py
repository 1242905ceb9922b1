"""Trains with torch.distributed.pipelining; each rank deletes the layers of the other stages."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--norm-over", choices=["stage", "model"], default="model")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
VOCAB, DIM, LAYERS, MAX_NORM = 64, 32, 4, 0.25
is_first, is_last = rank == 0, rank == world - 1


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(DIM)
        self.w1, self.w3 = nn.Linear(DIM, 48, bias=False), nn.Linear(DIM, 48, bias=False)
        self.w2 = nn.Linear(48, DIM, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        return x + self.w2(F.silu(self.w1(normed)) * self.w3(normed))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCAB, DIM)
        self.layers = nn.ModuleDict({str(number): Block() for number in range(LAYERS)})
        self.output = nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.tok_embeddings is not None:
            x = self.tok_embeddings(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.output is None else self.output(x)


def loss_fn(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randint(VOCAB, (40, 9))), batch_size=8)
model = Transformer()
if world > 1:
    for number in range(LAYERS):
        if number * world // LAYERS != rank:
            del model.layers[str(number)]
    if not is_first:
        model.tok_embeddings = None
    if not is_last:
        model.output = None
    stage = PipelineStage(model, rank, world, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=loss_fn)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for (tokens,) in loader:
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    optimizer.zero_grad()
    losses = []
    if world == 1:
        losses.append(loss_fn(model(inputs), labels))
        losses[0].backward()
    elif is_first:
        schedule.step(inputs)
    elif is_last:
        schedule.step(target=labels, losses=losses)
    else:
        schedule.step()
    if args.norm_over == "stage":
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    else:
        squared = nn.utils.get_total_norm([p.grad for p in model.parameters()]) ** 2
        if world > 1:
            dist.all_reduce(squared)
        norm = squared.sqrt()
        nn.utils.clip_grads_with_norm_(model.parameters(), MAX_NORM, norm)
    optimizer.step()
    if is_last:
        print(f"loss {torch.stack(losses).mean().item():.6f} norm {norm.item():.6f}")
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
