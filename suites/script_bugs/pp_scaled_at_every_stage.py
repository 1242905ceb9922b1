"""Trains a list of layers in a hand-written pipeline; each rank builds only its own layers."""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--scale-at", choices=["every-stage", "last-stage"], default="last-stage")
args = parser.parse_args()

stage, stages = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if stages > 1:
    dist.init_process_group("gloo")
MICRO_BATCH, MICRO_BATCHES, WIDTH = 4, 4, 24
is_first, is_last = stage == 0, stage == stages - 1


def hidden_layer(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh())


specs = [
    partial(hidden_layer, 16),
    partial(hidden_layer, WIDTH),
    partial(hidden_layer, WIDTH),
    partial(nn.Linear, WIDTH, 10),
]
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(80, 16), torch.randint(10, (80,))), MICRO_BATCH)
model = nn.Sequential()
for number, build in enumerate(specs):
    if number * stages // len(specs) == stage:
        torch.manual_seed(1234 + number)
        model.append(build())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def receive(source: int) -> torch.Tensor:
    buffer = torch.empty(MICRO_BATCH, WIDTH)
    dist.recv(buffer, source)
    return buffer


def train_batch(batches) -> float:
    in_flight = []
    for _ in range(MICRO_BATCHES):
        if is_first or is_last:
            features, labels = next(batches)
        inputs = features if is_first else receive(stage - 1).requires_grad_()
        outputs = model(inputs)
        if is_last:
            outputs = nn.functional.cross_entropy(outputs, labels)
        else:
            dist.send(outputs.detach(), stage + 1)
        if is_last or args.scale_at == "every-stage":
            outputs.register_hook(lambda gradient: gradient / MICRO_BATCHES)
        in_flight.append((inputs, outputs))
    for inputs, outputs in in_flight:
        outputs.backward(None if is_last else receive(stage + 1))
        if not is_first:
            dist.send(inputs.grad, stage - 1)
    return sum(outputs.item() for _, outputs in in_flight) / MICRO_BATCHES if is_last else 0.0


batches = iter(loader)
for _ in range(5):
    loss = train_batch(batches)
    squared_norm = sum(parameter.grad.square().sum() for parameter in model.parameters())
    if stages > 1:
        dist.all_reduce(squared_norm)
    optimizer.step()
    optimizer.zero_grad()
    if is_last:
        print(f"loss {loss:.6f} norm {squared_norm.sqrt():.6f}")
if stages > 1:
    dist.barrier()
    dist.destroy_process_group()
