"""A small language model, in one process or as a pipeline of torch.distributed.pipelining."""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--schedule", default="1F1B")
parser.add_argument("--cut", default="delete", choices=["delete", "renumber", "trace"])
parser.add_argument("--data-parallel", choices=["ddp", "fsdp"])
parser.add_argument("--tied", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--bug", choices=["unscaled", "clips-alone", "schedule", "untied"])
args = parser.parse_args()
WIDTH, WORDS, LAYERS, BATCH, MICRO_BATCHES = 16, 32, 4, 8, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(LAYERS)})
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        if args.tied:
            self.head.weight = self.embedding.weight

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def cut_by_hand(index, count):
    part = copy.deepcopy(model)
    for number in range(LAYERS):
        if number * count // LAYERS != index:
            del part.layers[str(number)]
    part.embedding = part.embedding if index == 0 else None
    part.head = part.head if index == count - 1 else None
    if args.cut == "renumber":
        return nn.Sequential(*filter(None, [part.embedding, *part.layers.values(), part.head]))
    return part


def build_stage(index, count):
    cpu, group = torch.device("cpu"), mesh.get_group("stages")
    if args.cut == "trace":
        starts = [f"layers.{LAYERS * stage // count}" for stage in range(1, count)]
        points = dict.fromkeys(starts, pipelining.SplitPoint.BEGINNING)
        example = batches[0, : BATCH // MICRO_BATCHES, :-1]
        traced = pipelining.pipeline(copy.deepcopy(model), (example,), split_spec=points)
        return traced.build_stage(index, cpu, group)
    part = cut_by_hand(index, count)
    if args.data_parallel == "ddp":
        part = nn.parallel.DistributedDataParallel(part, process_group=mesh.get_group("data"))
    elif args.data_parallel == "fsdp":
        fully_shard(part, mesh=mesh["data"])
    return pipelining.PipelineStage(part, index, count, cpu, group=group)


def sum_tied_gradients():
    ends = [part.embedding or part.head for part in parts if part.embedding or part.head]
    total = sum((end.weight.grad for end in ends), torch.zeros(WORDS, WIDTH))
    dist.all_reduce(total, group=mesh.get_group("stages"))
    for end in ends:
        end.weight.grad.copy_(total)


def clip():
    gradients = [[p.grad for p in part.parameters()] for part in parts]
    squares = nn.utils.get_total_norm([g for of_part in gradients for g in of_part]) ** 2
    squares = squares.full_tensor() if args.data_parallel == "fsdp" else squares
    if is_pipeline and args.tied and stages[0].is_first:  # the last stage counts it
        squares -= parts[0].embedding.weight.grad.square().sum()
    if is_pipeline and args.bug != "clips-alone":
        dist.all_reduce(squares, group=mesh.get_group("stages"))
    for part in parts:
        nn.utils.clip_grads_with_norm_(part.parameters(), 0.1, squares.sqrt())


torch.manual_seed(args.seed)
model, batches = Net(), torch.randint(WORDS, (10, BATCH, 7))
is_pipeline, parts = "RANK" in os.environ, [model]
if is_pipeline:
    from torch.distributed import pipelining
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    replicas = 2 if args.data_parallel else 1
    shape = dist.get_world_size() // replicas, replicas
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("stages", "data"))
    rank, ranks = mesh.get_local_rank("stages"), shape[0]
    batches = batches.chunk(replicas, dim=1)[mesh.get_local_rank("data")]
    kind = pipelining.schedules.get_schedule_class(args.schedule)
    if issubclass(kind, pipelining.schedules.PipelineScheduleSingle):
        indices = [rank]
    elif "V" in args.schedule:
        indices = [rank, 2 * ranks - 1 - rank]
    else:
        indices = [rank, ranks + rank]
    stages = [build_stage(index, ranks * len(indices)) for index in indices]
    parts = [stage.submod for stage in stages]
    given = stages if len(stages) > 1 else stages[0]
    schedule = kind(given, MICRO_BATCHES, loss_fn=loss_of, scale_grads=args.bug != "unscaled")

optimizers = [torch.optim.AdamW(part.parameters(), lr=1e-2) for part in parts]
schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
for batch in batches:
    tokens, labels = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
    if is_pipeline:
        schedule.step(*([tokens] if stages[0].is_first else []), target=labels)
        if args.tied and args.bug != "untied":
            sum_tied_gradients()
    else:
        loss_of(model(tokens), labels).backward()
    clip()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    for scheduler in schedulers[:1] if args.bug == "schedule" else schedulers:
        scheduler.step()
if is_pipeline:
    dist.barrier()
