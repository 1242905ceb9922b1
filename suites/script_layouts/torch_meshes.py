"""A small language model, in one process or with DTensors on a device mesh.

The mesh's dimensions have names that say nothing. The inner one splits the model or the sequences,
and the outer one, if there are four ranks, is data-parallel.
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from torch.distributed.tensor import distribute_tensor as distribute

SPLITS = ["tensor", "sequence", "own-batches", "fused", "experts", "shared-experts", "context"]
parser = argparse.ArgumentParser()
parser.add_argument("split", nargs="?", choices=SPLITS)
parser.add_argument("--data-parallel", choices=["ddp", "fsdp", "fsdp2"])
parser.add_argument("--device", default="cpu")
parser.add_argument("--length", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--bug", choices=["other-batches", "norm", "doubled"])
args = parser.parse_args()
WIDTH, WORDS, EXPERTS, BATCH = 16, 33, 4, 8


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.down(gate.sigmoid() * value)


class Mlp(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Experts(nn.Module):
    """Every expert sees every token."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        if not isinstance(self.weight, DTensor):
            return torch.einsum("bsi,eio->ebso", x, self.weight).tanh().sum(0)
        weight, is_shared = self.weight.to_local(), args.split == "shared-experts"
        if not is_shared and args.bug != "doubled":  # each rank's loss is a mean of its own
            weight = (weight + weight.detach()) / 2
        tokens = [Replicate() if is_shared else Shard(0)]
        x = DTensor.from_local(x, inner, tokens).full_tensor(grad_placements=[Partial()])
        term = torch.einsum("bsi,eio->ebso", x, weight).tanh().sum(0)
        return DTensor.from_local(term, inner, [Partial()]).redistribute(inner, tokens).to_local()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.norm, self.mlp = nn.LayerNorm(WIDTH), Mlp()
        self.gated, self.experts = Gated(), Experts()
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        heads = self.qkv(x).unflatten(-1, (3, 1, WIDTH)).permute(2, 0, 3, 1, 4).contiguous()
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]
        x = x + self.mlp(self.norm(x))
        return self.head(x + self.gated(x) + self.experts(x))


def split_model():
    column, row = parallel.ColwiseParallel, parallel.RowwiseParallel
    if args.split == "tensor":
        plan = {"mlp.0": column(), "mlp.2": row()}
    elif args.split == "own-batches":
        plan = {"mlp.0": column(input_layouts=Shard(0)), "mlp.2": row(output_layouts=Shard(0))}
    elif args.split == "sequence":  # with loss parallelism, over an odd number of words
        cut = parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
        parallel.parallelize_module(model.norm, inner, cut)
        plan = {"norm": parallel.SequenceParallel(), "mlp.0": column(), "mlp.2": row()}
        plan["head"] = column(use_local_output=False)
    else:
        plan = {}
    parallel.parallelize_module(model, inner, plan)
    if args.split == "fused":
        split_fused(model.gated)
    if "experts" in args.split:
        model.experts.weight = nn.Parameter(distribute(model.experts.weight, inner, [Shard(0)]))
    if args.bug == "norm":
        model.norm.weight.register_hook(
            lambda gradient: DTensor.from_local(gradient.to_local(), inner, [Replicate()])
        )


def split_fused(gated):
    """Each rank gets half of the gate and half of the value."""
    from torch.distributed.tensor.placement_types import _StridedShard

    parallel.parallelize_module(gated.down, inner, parallel.RowwiseParallel())
    for name, tensor in list(gated.up.named_parameters()):
        shard = distribute(tensor, inner, [_StridedShard(0, split_factor=2)])
        gated.up.register_parameter(name, nn.Parameter(shard))

    def forward(x):
        x = DTensor.from_local(x, inner, [Replicate()]).to_local(grad_placements=[Partial()])
        return F.linear(x, gated.up.weight.to_local(), gated.up.bias.to_local())

    gated.up.forward = forward


def wrap():
    if args.data_parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model, device_mesh=outer)
    if args.data_parallel == "fsdp":
        where = torch.device(args.device)
        return fsdp.FullyShardedDataParallel(
            model, device_mesh=outer, use_orig_params=True, device_id=where
        )
    if args.data_parallel == "fsdp2" and args.split == "experts":
        fsdp.fully_shard(model.experts, mesh=outer)
        return fsdp.fully_shard(model, mesh=mesh._flatten())
    if args.data_parallel == "fsdp2":
        return fsdp.fully_shard(model, mesh=mesh._flatten() if args.split == "context" else outer)
    return model


def cut_sequences(*tensors):
    if args.split != "context":
        return contextlib.nullcontext()
    from torch.distributed.tensor.experimental import context_parallel

    return context_parallel(inner, buffers=list(tensors), buffer_seq_dims=[1] * len(tensors))


torch.manual_seed(args.seed)
model, batches = Net(), torch.randint(WORDS, (10, BATCH, args.length + 1))
is_distributed = "RANK" in os.environ
reads_its_own = args.split in ("experts", "own-batches")
if args.device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
model, batches = model.to(args.device), batches.to(args.device)
if is_distributed:
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    shape = dist.get_world_size() // 2, 2
    mesh = dist.init_device_mesh(args.device, shape, mesh_dim_names=("a", "b"))
    outer, inner = mesh["a"], mesh["b"]
    batches = batches.chunk(outer.size(), dim=1)[outer.get_local_rank()]
    if reads_its_own:
        batches = batches.chunk(2, dim=1)[inner.get_local_rank()]
    if args.bug == "other-batches":
        batches = batches.roll(inner.get_local_rank(), dims=0)
    split_model()
    model = wrap()

averages_by_hand = (reads_its_own or args.split == "context") and not args.data_parallel
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
for batch in batches:
    tokens, labels = batch[:, :-1].clone(), batch[:, 1:].clone()
    loss_context = (
        parallel.loss_parallel() if args.split == "sequence" else contextlib.nullcontext()
    )
    with cut_sequences(tokens, labels), loss_context:
        F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()).backward()
    for parameter in model.parameters() if averages_by_hand else ():
        if not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad)
            parameter.grad /= 2
        elif args.split == "own-batches":
            parameter.grad /= 2
    optimizer.step()
    optimizer.zero_grad()
if is_distributed:
    dist.barrier()
