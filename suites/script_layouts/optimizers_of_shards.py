"""Optimizers under hand-written tensor parallelism, which may need to see whole tensors."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--optimizer", choices=["lamb", "muon", "masters"])
parser.add_argument("--fault", action="store_true", help="LAMB takes each shard's own norms")
args = parser.parse_args()

ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if ranks > 1:
    dist.init_process_group("gloo")


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context, term):
        total = term.clone()
        if ranks > 1:
            dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context, gradient):
        return gradient


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter((0.2 * torch.randn(32, 12)).chunk(ranks, dim=0)[rank].clone())
        self.down = nn.Parameter((0.2 * torch.randn(12, 32)).chunk(ranks, dim=1)[rank].clone())
        self.head = nn.Linear(12, 4)

    def forward(self, rows):
        return self.head(SumOverRanks.apply((rows @ self.up.T).tanh() @ self.down.T))


class Lamb(torch.optim.Optimizer):
    def __init__(self, model):
        shards = {"params": [model.up, model.down], "is_sharded": True}
        super().__init__([shards, {"params": model.head.parameters()}], {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weights in group["params"]:
                move = weights.grad / (weights.grad.abs() + 1e-6)
                squares = torch.stack([weights.square().sum(), move.square().sum()])
                if ranks > 1 and group.get("is_sharded") and not args.fault:
                    dist.all_reduce(squares)
                weights -= group["lr"] * (squares[0] / squares[1]).sqrt() * move


torch.manual_seed(0)
model = Mlp()
inputs, targets = torch.randn(12, 48, 12), torch.randn(12, 48, 4)
masters = [parameter.detach().clone() for parameter in model.parameters()]
if args.optimizer == "masters":
    optimizers = [torch.optim.AdamW(masters)]
elif args.optimizer == "muon":  # torch's orthogonalises whatever it is given
    optimizers = [
        torch.optim.Muon([model.up, model.down]),
        torch.optim.AdamW(model.head.parameters()),
    ]
else:
    optimizers = [Lamb(model)]

for rows, wanted in zip(inputs, targets, strict=True):
    nn.functional.mse_loss(model(rows), wanted).backward()
    for parameter, master in zip(model.parameters(), masters, strict=True):
        master.grad = parameter.grad
    for optimizer in optimizers:
        optimizer.step()
    if args.optimizer == "masters":
        for parameter, master in zip(model.parameters(), masters, strict=True):
            parameter.data.copy_(master)
    model.zero_grad()
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
