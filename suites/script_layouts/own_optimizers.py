"""Optimizers that step copies of the parameters, or reduce the gradients inside `step()`.

With `--style plain` it is the baseline of all the others, in one process or on several ranks.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch import nn

STYLES = ["plain", "masters", "shards", "flat", "scaled", "owners", "gathers"]
STYLES += ["subclass", "wrapper", "reduces", "main_grad", "in_place", "muon"]
FAULTS = ["none", "sum", "unreduced", "ungathered", "stale", "momentum", "twice", "clip"]
parser = argparse.ArgumentParser()
parser.add_argument("--style", choices=STYLES, default="plain")
parser.add_argument("--fault", choices=FAULTS, default="none")
parser.add_argument("--rule", choices=["adam", "sgd"], default="adam")
parser.add_argument("--bf16", action="store_true", help="the model's weights are in bf16")
parser.add_argument("--sums", action="store_true", help="divide the loss, and sum the gradients")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if ranks > 1:
    dist.init_process_group("gloo")

torch.manual_seed(args.seed)
model = nn.Sequential(
    nn.Linear(12, 24),
    nn.LayerNorm(24),
    nn.Tanh(),
    nn.Linear(24, 24),
    nn.LayerNorm(24),
    nn.Tanh(),
    nn.Linear(24, 24),
    nn.Tanh(),
    nn.Linear(24, 5),
).to(torch.bfloat16 if args.bf16 else torch.float32)
parameters, faulty = list(model.parameters()), model[6].weight
inputs, targets = torch.randn(12, 48, 12), torch.randn(12, 48, 5)


def has_fault(name, parameter):
    return args.fault == name and parameter is faulty


def reduced(parameter, gradient):
    gradient = gradient.float().clone()
    if ranks == 1 or has_fault("unreduced", parameter):
        return gradient
    dist.all_reduce(gradient)
    return gradient if args.sums or has_fault("sum", parameter) else gradient / ranks


def shard_of(tensor):
    flat = tensor.detach().flatten().float()
    return nn.functional.pad(flat, (0, -len(flat) % ranks)).chunk(ranks)[rank].clone()


def gathered(shard):
    shards = [torch.empty_like(shard) for _ in range(ranks)]
    if ranks == 1:
        return shard.detach()
    dist.all_gather(shards, shard.detach())
    return torch.cat(shards)


def gather_into(parameter, shard):
    flat = parameter.data.view(-1)
    whole = gathered(shard)[: len(flat)]
    if has_fault("ungathered", parameter):
        mine = slice(rank * len(shard), (rank + 1) * len(shard))
        flat[mine] = whole[mine]
    else:
        flat.copy_(whole)


def torch_optimizer(tensors):
    if args.rule == "sgd":
        return torch.optim.SGD(tensors, lr=args.lr, momentum=0.9)
    return torch.optim.AdamW(tensors, lr=args.lr, weight_decay=0.1)


class Plain:
    def __init__(self):
        self.inner = torch_optimizer(parameters)

    def step(self):
        for parameter in parameters:
            parameter.grad.copy_(reduced(parameter, parameter.grad))
        self.inner.step()


class Masters:
    """Whole copies in fp32."""

    def __init__(self):
        self.masters = [parameter.detach().float().clone() for parameter in parameters]
        self.inner = torch_optimizer(self.masters)

    def step(self):
        for parameter, master in zip(parameters, self.masters, strict=True):
            master.grad = reduced(parameter, parameter.grad)
        model.zero_grad()
        self.inner.step()
        for parameter, master in zip(parameters, self.masters, strict=True):
            parameter.data.copy_(master)


class Shards:
    """ZeRO-1, with a padded shard of each parameter. `scaled` ones cannot be placed."""

    def __init__(self):
        self.scale = 3.0 if args.style == "scaled" else 1.0
        self.shards = [(self.scale * shard_of(p)).requires_grad_() for p in parameters]
        self.inner = torch_optimizer(self.shards)
        self.inner.param_groups[0]["lr"] *= self.scale
        self.inner.param_groups[0]["weight_decay"] /= self.scale

    def step(self):
        for parameter, shard in zip(parameters, self.shards, strict=True):
            shard.grad = shard_of(reduced(parameter, parameter.grad))
        self.inner.step()
        for parameter, shard in zip(parameters, self.shards, strict=True):
            gather_into(parameter, shard / self.scale)


class Subclass(torch.optim.AdamW):
    """As `Shards`. Its shards get their gradients only inside its own step."""

    def __init__(self):
        self.shards = [shard_of(parameter) for parameter in parameters]
        super().__init__(self.shards, lr=args.lr, weight_decay=0.1)

    def step(self):
        for parameter, shard in zip(parameters, self.shards, strict=True):
            shard.grad = shard_of(reduced(parameter, parameter.grad))
        super().step()
        for parameter, shard in zip(parameters, self.shards, strict=True):
            gather_into(parameter, shard)


class Wrapper(torch.optim.Optimizer):
    """It lists the parameters, and leaves the step to an optimizer of their shards."""

    def __init__(self):
        super().__init__(parameters, {})
        self.shards = Shards()
        self.inner = self.shards.inner

    def step(self):
        self.shards.step()


class Flat:
    """ZeRO-1, with a shard of one flat buffer."""

    def __init__(self):
        self.shard = shard_of(torch.cat([p.flatten() for p in parameters])).requires_grad_()
        self.inner = torch_optimizer([self.shard])

    def step(self):
        self.shard.grad = shard_of(torch.cat([reduced(p, p.grad).flatten() for p in parameters]))
        if args.fault == "clip":  # in one process that is right
            self.shard.grad *= 0.1 / self.shard.grad.norm().clamp(min=0.1)
        self.inner.step()
        sizes = [parameter.numel() for parameter in parameters]
        weights = gathered(self.shard)[: sum(sizes)].split(sizes)
        for parameter, values in zip(parameters, weights, strict=True):
            if not has_fault("ungathered", parameter):
                parameter.data.copy_(values.view_as(parameter))


class Owners:
    """Each rank steps some whole parameters, and broadcasts them."""

    def __init__(self):
        self.inner = torch_optimizer(parameters[rank::ranks])

    def step(self):
        for parameter in parameters:
            parameter.grad.copy_(reduced(parameter, parameter.grad))
        self.inner.step()
        for index, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, index % ranks)


class Gathers:
    """Each rank steps the whole parameters with its shard of the gradient, and keeps that shard."""

    def __init__(self):
        self.inner = torch_optimizer(parameters)

    def step(self):
        for parameter in parameters:
            keep_only_the_shard_reduced(parameter)
        self.inner.step()
        for parameter in parameters:
            gather_into(parameter, shard_of(parameter))


def keep_only_the_shard_reduced(parameter):
    size = math.ceil(parameter.numel() / ranks)
    mine = slice(rank * size, (rank + 1) * size)
    parameter.grad.view(-1)[mine] = reduced(parameter, parameter.grad).view(-1)[mine]


class Reduces(torch.optim.Optimizer):
    """It reduces each gradient, steps its shard with a state for that alone, and gathers."""

    def __init__(self):
        super().__init__(parameters, {"lr": args.lr})

    def gradient_of(self, parameter):
        if args.style == "in_place":
            return shard_of(parameter.grad)
        given = parameter.main_grad if args.style == "main_grad" else parameter.grad
        return shard_of(reduced(parameter, given))

    def step(self):
        for parameter in parameters:
            if args.style == "muon" and parameter.ndim == 2:
                self.step_a_matrix(parameter)
            else:
                self.step_a_shard(parameter)

    def step_a_shard(self, parameter):
        gradient, weights, state = (
            self.gradient_of(parameter),
            shard_of(parameter),
            self.state[parameter],
        )
        count = state["step"] = state.get("step", 0) + 1
        momentum = state.setdefault("exp_avg", torch.zeros_like(gradient))
        if has_fault("momentum", parameter):
            momentum.copy_(gathered(momentum).chunk(ranks)[0])
        if args.rule == "sgd":
            move = momentum.mul_(0.9).add_(gradient)
        else:
            square = state.setdefault("exp_avg_sq", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 0.1)
            square.lerp_(gradient.square(), 0.001)
            root = (square / (1 - 0.999**count)).sqrt() + 1e-8
            move = momentum / (1 - 0.9**count) / root + 0.1 * weights
        steps = 2 if has_fault("twice", parameter) else 1
        gather_into(parameter, weights - steps * self.param_groups[0]["lr"] * move)

    def step_a_matrix(self, parameter):
        """One rank orthogonalises its momentum, in bf16, and broadcasts the new weights."""
        gradient = reduced(parameter, parameter.grad)
        owner = next(i for i, p in enumerate(parameters) if p is parameter) // 2 % ranks
        if rank == owner:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(gradient))
            matrix = momentum.lerp_(gradient, 0.05).bfloat16()
            matrix = matrix / matrix.norm()
            for _ in range(8):
                matrix = 1.5 * matrix - 0.5 * matrix @ matrix.T @ matrix
            parameter.data.sub_(matrix, alpha=10 * self.param_groups[0]["lr"])
        if ranks > 1:
            dist.broadcast(parameter.data, owner)


KINDS = {"plain": Plain, "masters": Masters, "shards": Shards, "scaled": Shards, "flat": Flat}
KINDS |= {"owners": Owners, "gathers": Gathers, "subclass": Subclass, "wrapper": Wrapper}
optimizer = KINDS.get(args.style, Reduces)()
if args.fault == "stale":  # as if a checkpoint were loaded after the copies were made
    faulty.data.mul_(0.5)

for rows, wanted in zip(inputs, targets, strict=True):
    outputs = model(rows.chunk(ranks)[rank].to(faulty.dtype)).float()
    loss = nn.functional.mse_loss(outputs, wanted.chunk(ranks)[rank])
    (loss / ranks if args.sums else loss).backward()
    for parameter in parameters:
        if args.style == "main_grad":
            parameter.main_grad, parameter.grad = parameter.grad.float(), None
        elif args.style == "in_place":
            keep_only_the_shard_reduced(parameter)
    optimizer.step()
    model.zero_grad()
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
