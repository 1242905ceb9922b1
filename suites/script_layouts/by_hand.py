"""A small GPT with hand-written tensor, sequence, context, pipeline and expert parallelism.

The ranks that --tp, --cp and --pp leave are data-parallel, and with --ep they share the experts.
Q, K and V are fused, as are the gate and the up projection. The vocabulary is padded, each stage
numbers its layers from 0, and the output layer is tied to the embedding.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

FAULTS = ("input-sum", "norm-sum", "tie", "expert-scale", "stage-scale", "context", "split", "clip")
VOCABULARY, HEADS, LENGTH, BATCH, MICRO_BATCHES = 61, 4, 16, 8, 2

parser = argparse.ArgumentParser()
for axis in ("tp", "cp", "pp"):
    parser.add_argument(f"--{axis}", type=int, default=1)
parser.add_argument("--sp", action="store_true", help="split the sequences between the layers")
parser.add_argument("--ep", action="store_true")
parser.add_argument("--experts", type=int, default=0)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--shard", choices=("none", "ddp", "zero", "fsdp"), default="none")
parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), default="fp32")
parser.add_argument("--clip", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--redraw", action="store_true", help="start from other weights")
parser.add_argument("--fault", choices=FAULTS)
args = parser.parse_args()

world = int(os.environ.get("WORLD_SIZE", 1))
sizes = {"dp": world // (args.pp * args.cp * args.tp), "pp": args.pp, "cp": args.cp, "tp": args.tp}
place, groups = dict.fromkeys(sizes, 0), {}
if world > 1:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    place = {axis: mesh.get_local_rank(axis) for axis in sizes}
    groups = {axis: mesh.get_group(axis) for axis in sizes}
is_first, is_last = place["pp"] == 0, place["pp"] == args.pp - 1


def summed(tensor, axis):
    if sizes[axis] > 1:
        tensor = tensor.contiguous().clone()
        dist.all_reduce(tensor, group=groups[axis])
    return tensor


def gathered(tensor, axis, dim):
    if sizes[axis] == 1:
        return tensor
    parts = [tensor.new_empty(tensor.shape) for _ in range(sizes[axis])]
    dist.all_gather(parts, tensor.contiguous(), group=groups[axis])
    return torch.cat(parts, dim)


def share(tensor, axis, dim):
    return tensor.chunk(sizes[axis], dim)[place[axis]]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, forward, backward):
        ctx.exchange = backward
        return forward(tensor).clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.exchange(gradient), None, None


def all_gather(x, axis, dim):
    return Exchange.apply(
        x, lambda t: gathered(t, axis, dim), lambda g: share(summed(g, axis), axis, dim)
    )


def reduce_scatter(x, axis, dim):
    return Exchange.apply(
        x, lambda t: share(summed(t, axis), axis, dim), lambda g: gathered(g, axis, dim)
    )


def enter_shards(x):
    if args.sp:
        return all_gather(x, "tp", 1)
    return Exchange.apply(x, lambda t: t, lambda g: summed(g, "tp"))


def leave_shards(x):
    if args.sp:
        return reduce_scatter(x, "tp", 1)
    return Exchange.apply(x, lambda t: summed(t, "tp"), lambda g: g)


def cut(layer, dim, sections=1):
    """Keeps this rank's part of each section."""
    for name, whole in list(layer.named_parameters()):
        parts = [share(section, "tp", dim) for section in whole.detach().chunk(sections, dim)]
        setattr(layer, name, nn.Parameter(torch.cat(parts, dim)))
    layer.is_split = args.tp > 1


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate_up = nn.Linear(width, 6 * width)
        self.down = nn.Linear(3 * width, width, bias=False)
        nn.init.zeros_(self.gate_up.bias)
        cut(self.gate_up, 0, sections=2)
        cut(self.down, 1)
        self.sums_its_input = True

    def forward(self, x):
        gate, up = self.gate_up(enter_shards(x) if self.sums_its_input else x).chunk(2, -1)
        return leave_shards(self.down(F.silu(gate) * up))


class Experts(nn.Module):
    """Every token goes to every expert, so that rounding cannot change its route."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, args.experts, bias=False)
        experts = [Mlp(width) for _ in range(args.experts)]
        numbers = torch.arange(args.experts)
        self.numbers = (share(numbers, "dp", 0) if args.ep else numbers).tolist()
        self.experts = nn.ModuleList(experts[number] for number in self.numbers)

    def forward(self, x):
        weights = self.router(x).softmax(-1)
        if args.ep:
            x, weights = all_gather(x, "dp", 0), all_gather(weights, "dp", 0)
        y = sum(
            weights[..., n, None] * expert(x)
            for n, expert in zip(self.numbers, self.experts, strict=True)
        )
        return reduce_scatter(y, "dp", 0) if args.ep else y


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width, bias=False)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Experts(width) if args.experts else Mlp(width)
        cut(self.qkv, 0, sections=1 if args.fault == "split" else 3)
        cut(self.out, 1)

    def forward(self, x):
        fused = self.qkv(enter_shards(self.norm1(x)))
        heads = fused.unflatten(-1, (3, HEADS // args.tp, -1)).permute(2, 0, 3, 1, 4)
        keys_and_values = all_gather(heads[1:], "cp", 3)
        if args.fault == "context":
            keys_and_values = keys_and_values.detach()
        mask = share(torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), "cp", 0)
        mixed = F.scaled_dot_product_attention(heads[0], *keys_and_values, attn_mask=mask)
        x = x + leave_shards(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.mlp(self.norm2(x))


class Stage(nn.Module):
    def __init__(self, width):
        super().__init__()
        words = 0.1 * torch.randn(VOCABULARY, width)
        words = share(F.pad(words, (0, 0, 0, -VOCABULARY % args.tp)), "tp", 0)
        blocks = [Block(width) for _ in range(args.layers)]
        if args.fault == "input-sum":
            blocks[-1].mlp.sums_its_input = False
        if is_first:
            self.embedding = nn.Embedding.from_pretrained(words.clone(), freeze=False)
            self.embedding.is_split = args.tp > 1
        numbers = share(torch.arange(args.layers), "pp", 0)
        self.blocks = nn.ModuleList(blocks[number] for number in numbers)
        if is_last:
            self.norm = nn.LayerNorm(width)
            self.head = nn.Linear(width, len(words), bias=False)
            self.head.weight = self.embedding.weight if is_first else nn.Parameter(words.clone())
            self.head.is_split = args.tp > 1

    def forward(self, x):
        if is_first:
            rows = self.embedding.num_embeddings
            row = x - place["tp"] * rows
            is_here = (row >= 0) & (row < rows)
            x = leave_shards(self.embedding(row * is_here) * is_here[..., None])
        for block in self.blocks:
            x = block(x)
        if is_last:
            logits = self.head(enter_shards(self.norm(x)))
            x = Exchange.apply(
                logits, lambda t: gathered(t, "tp", -1), lambda g: share(g, "tp", -1)
            )
            x = x[..., :VOCABULARY]
        return x.float()


def neighbour(offset):
    return dist.get_global_rank(groups["pp"], place["pp"] + offset)


def run_micro_batches(model, batch):
    """All forward passes, and then all backward passes."""
    dtype = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[args.precision]
    passes = []
    for rows in batch.chunk(MICRO_BATCHES if args.pp > 1 else 1):
        x, targets = share(rows[:, :-1], "cp", 1), share(rows[:, 1:], "cp", 1)
        if not is_first:
            x = torch.empty(len(x), x.shape[1] // (args.tp if args.sp else 1), args.width)
            dist.recv(x, neighbour(-1))
            x.requires_grad_()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            y = model(x)
        if is_last:
            y = F.cross_entropy(y.flatten(0, 1), targets.flatten())
            if args.fault != "stage-scale":
                y = y * len(rows) / len(batch)
        else:
            dist.send(y.detach(), neighbour(1))
        passes.append((x, y))
    for x, y in passes:
        gradient = None
        if not is_last:
            gradient = torch.empty_like(y)
            dist.recv(gradient, neighbour(1))
        y.backward(gradient)
        if not is_first:
            dist.send(x.grad, neighbour(-1))


def gradients_of(stage):
    """Each with its name, and whether the tensor-parallel ranks each have a part of it."""
    for name, parameter in stage.named_parameters():
        layer = stage.get_submodule(name.rpartition(".")[0])
        gradient = parameter.grad.to_local() if args.shard == "fsdp" else parameter.grad
        yield name, gradient, getattr(layer, "is_split", False)


def reduce_gradients(stage):
    for name, gradient, is_split in gradients_of(stage):
        if args.sp and not is_split and args.fault != "norm-sum":
            gradient.copy_(summed(gradient, "tp"))
        gradient.copy_(summed(gradient, "cp") / args.cp)
        if args.ep and ".experts." in name:
            gradient /= 1 if args.fault == "expert-scale" else sizes["dp"]
        elif args.shard in ("none", "zero"):
            gradient.copy_(summed(gradient, "dp") / sizes["dp"])
        if args.pp > 1 and name.startswith(("embedding", "head")) and args.fault != "tie":
            other = torch.empty_like(gradient)
            far_end = neighbour(args.pp - 1 if is_first else 1 - args.pp)
            sending = dist.isend(gradient.clone(), far_end)
            dist.recv(other, far_end)
            sending.wait()
            gradient += other


def clip(stage, threshold=0.5):
    """Each element enters the norm once, however many ranks hold it."""
    squares = torch.zeros(())
    for name, gradient, is_split in gradients_of(stage):
        is_spread = args.shard == "fsdp" or (args.ep and ".experts." in name)
        copies = (1 if is_split else args.tp) * (1 if is_spread else sizes["dp"])
        if not name.startswith("head"):
            squares += gradient.square().sum() / copies
    for axis in ("tp", "dp") if args.fault == "clip" else ("tp", "dp", "pp"):
        squares = summed(squares, axis)
    for _, gradient, _ in gradients_of(stage):
        gradient *= (threshold / squares.sqrt()).clamp(max=1)


torch.manual_seed(args.seed)
batches = torch.randint(VOCABULARY, (12, BATCH, LENGTH + 1))
torch.manual_seed(args.seed + 1000 * args.redraw)
model = stage = Stage(args.width)
if args.shard == "ddp":
    model = nn.parallel.DistributedDataParallel(stage, process_group=groups["dp"])
elif args.shard == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(stage, mesh=mesh["dp"])
if args.shard == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(
        stage.parameters(), torch.optim.AdamW, groups["dp"], lr=3e-3
    )
else:
    optimizer = torch.optim.AdamW(stage.parameters(), lr=3e-3)
for batch in batches:
    run_micro_batches(model, share(batch, "dp", 0))
    reduce_gradients(stage)
    if args.clip:
        clip(stage)
    optimizer.step()
    optimizer.zero_grad()
if world > 1:
    dist.barrier()
