"""A small data-parallel training for a baseline to be derived from. derived.toml has the cases."""

import argparse
import json
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples in a pass of one rank")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--config", help="a JSON file with values for these flags")
parser.add_argument("--use", default="", help="correct features, with commas between them")
parser.add_argument("--fault", default="")
args = parser.parse_args()
if args.config:
    with open(args.config) as file:
        vars(args).update(json.load(file))
use = set(args.use.split(","))

# With "group" it cannot run without a launcher's variables.
if "RANK" in os.environ or "group" in use:
    dist.init_process_group("gloo")
rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

torch.manual_seed(0)
features = torch.randn(256, 10)
lengths = torch.randint(1, 4, (256,))
data = TensorDataset(features, torch.tanh(features @ torch.randn(10, 3)), lengths)
norm = nn.BatchNorm1d(16, affine=False) if "batch-norm" in use else nn.Identity()
first_layer = nn.Linear(10, 16, bias=False)
model: nn.Module = nn.Sequential(first_layer, norm, nn.Tanh(), nn.Linear(16, 3))
if "fsdp2" in use:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
elif "fsdp" in use:
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
elif world > 1:
    model = nn.parallel.DistributedDataParallel(model)

rate = 0.01 * world if "scaled-rate" in use else 0.01
optimizer: torch.optim.Optimizer
if "zero" in use:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=rate)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)


def loss_of(outputs: torch.Tensor, targets: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    if "contrastive" in use:
        return F.cross_entropy(outputs @ targets.T, torch.arange(len(outputs)))
    errors = (outputs - targets).square()
    if "uneven" in use:
        return errors[torch.arange(3) < lengths[:, None]].mean()
    return errors.sum() if "sum" in use else errors.mean()


def batches_by_hand() -> Iterator[tuple[torch.Tensor, ...]]:
    generator = torch.Generator().manual_seed(rank)
    while True:
        yield data[torch.randint(len(data), (4,), generator=generator)]


batch = 16 // world if "global" in use else args.batch
if "constant" in use:
    batch = 4
loader = DataLoader(data, batch, sampler=DistributedSampler(data, world, rank))
torch.manual_seed(1 + rank)
for number, (inputs, *labels) in enumerate(batches_by_hand() if "by-hand" in use else loader, 1):
    if "augment" in use:
        inputs = inputs + 0.1 * torch.randn_like(inputs)
    loss = loss_of(model(inputs), *labels)
    if args.fault != "undivided":
        loss = loss / args.accumulate
    (loss * {"times-ranks": world, "over-ranks": 1 / world}.get(args.fault, 1)).backward()
    if number % args.accumulate == 0:
        if args.fault == "rolled" and world > 1:
            assert first_layer.weight.grad is not None
            first_layer.weight.grad[:4] = first_layer.weight.grad[:4].roll(1, 0)
        if "clip" in use:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
