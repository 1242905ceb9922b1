"""Data-parallel gradients and a ZeRO-1, each with the mistakes that can be planted in it."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.assertion.trial import Result, Trial, gathered, own, ranks, subject, summed

RATE, DECAY, STEPS = 1e-3, 0.1, 2


def _task(trial: Trial) -> tuple[Callable[[torch.dtype], nn.Module], Tensor, Tensor]:
    width, seed = 8 * trial.size(1, 4), trial.size(0, 10**6)

    def model(dtype: torch.dtype) -> nn.Module:
        torch.manual_seed(seed)
        middles = (
            nn.ReLU(),
            nn.Sequential(nn.LayerNorm(width), nn.GELU()),
            nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True),
        )
        layers = (nn.Linear(12, width), middles[trial.seed % 3], nn.Linear(width, 5))
        return nn.Sequential(*layers).to(dtype)

    samples = ranks() * trial.size(2, 8)
    return model, torch.randn(samples, 4, 12), torch.randint(5, (samples, 4))


def _backward(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    logits = model(x.to(next(model.parameters()).dtype))
    F.cross_entropy(logits.flatten(0, 1), y.flatten()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@subject(
    "no division by the world size",
    "divided twice",
    "never reduced",
    "the last rank is left out",
    "the last bucket is not reduced",
    "reduced in a coarser dtype",
    "an uneven last row is dropped",
)
def data_parallel_gradient(trial: Trial) -> Result:
    model, x, y = _task(trial)
    gradients = _backward(model(trial.dtype), own(x), own(y))
    divisor = ranks() ** (
        1 + trial.has("divided twice") - trial.has("no division by the world size")
    )
    coarser = torch.bfloat16 if trial.dtype is not torch.bfloat16 else torch.float8_e5m2
    for name, part in gradients.items():
        if trial.has("never reduced") or (
            trial.has("the last bucket is not reduced") and name == "0.bias"
        ):
            continue
        if trial.has("the last rank is left out") and dist.get_rank() == ranks() - 1:
            part = torch.zeros_like(part)
        if trial.has("reduced in a coarser dtype"):
            part = part.to(coarser).to(trial.dtype)
        gradients[name] = summed(part) / divisor
    if trial.has("an uneven last row is dropped"):
        gradients["0.weight"][-1] = 0
    return gradients, lambda dtype: _backward(model(dtype), x, y)


@subject()
def gradient_under_autocast(trial: Trial) -> Result:
    model, x, y = _task(trial)

    def gradients(dtype: torch.dtype, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        with torch.autocast("cpu", trial.dtype, enabled=trial.dtype is not torch.float32):
            return _backward(model(dtype), x, y)

    parts = gradients(torch.float32, own(x), own(y))
    return {n: summed(p) / ranks() for n, p in parts.items()}, lambda dtype: gradients(dtype, x, y)


@subject(
    "clipped by the shard's norm", "the shards' norms are added", "padding counted in the norm"
)
def clipped_shard(trial: Trial) -> Result:
    gradient = 1e-3 * torch.randn(ranks() * trial.size(8, 512))
    limit = gradient.norm().item() / 3
    part = own(gradient).to(trial.dtype)
    squares = part.float().square().sum()
    if trial.has("padding counted in the norm"):
        squares += part[: len(part) // 8].float().square().sum()
    norm = squares.sqrt() if trial.has("clipped by the shard's norm") else summed(squares).sqrt()
    norm = summed(squares.sqrt()) if trial.has("the shards' norms are added") else norm

    def reference(dtype: torch.dtype) -> Tensor:
        whole = gradient.to(dtype)
        return own(whole * (limit / whole.norm()))

    return part * (limit / norm).to(trial.dtype), reference


def _zero_1(trial: Trial, model: nn.Module, x: Tensor, y: Tensor, is_adam: bool) -> None:
    def flat(tensors: list[Tensor]) -> Tensor:
        whole = parameters_to_vector(tensors).detach()
        return F.pad(whole, (0, -len(whole) % ranks()))

    parameters = list(model.parameters())
    shard = own(flat([*parameters])).float().clone()
    first, second = torch.zeros(2, len(shard))
    for step in range(1, STEPS + 1):
        total = summed(flat(list(_backward(model, own(x), own(y)).values())))
        gradient = own(total).float() / (
            1 if trial.has("no division by the world size") else ranks()
        )
        if trial.has("a step is skipped") and step == STEPS:
            break
        if trial.has("the state is lost between steps"):
            first, second = torch.zeros(2, len(shard))
        if is_adam:
            if trial.has("decay is added to the gradient"):
                gradient = gradient + DECAY * shard
            else:
                shard *= 1 - RATE * DECAY
            first, second = first.lerp(gradient, 0.1), second.lerp(gradient.square(), 0.001)
            count = step + trial.has("the step count starts at two")
            change = RATE * first / (1 - 0.9**count) / ((second / (1 - 0.999**count)).sqrt() + 1e-6)
        else:
            first = 0.9 * first + gradient
            change = 100 * RATE * first
        if trial.has("a shard's last elements are not stepped"):
            change[-4:] = 0
        shard -= change
        parts = gathered(shard.to(trial.dtype))
        if trial.has("the last rank's shard is not gathered"):
            parts[-1] = flat([*parameters]).chunk(ranks())[-1]
        vector_to_parameters(torch.cat(parts), parameters)


def _trained(trial: Trial, is_adam: bool, as_an_update: bool) -> Result:
    model, x, y = _task(trial)

    def result(trained: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
        start = model(dtype).state_dict()
        return {n: w - start[n] * as_an_update for n, w in trained.state_dict().items()}

    def reference(dtype: torch.dtype) -> dict[str, Tensor]:
        whole = model(dtype)
        masters = [
            p.detach().to(torch.promote_types(dtype, torch.float32)) for p in whole.parameters()
        ]
        adam = torch.optim.AdamW(masters, RATE, eps=1e-6, weight_decay=DECAY)
        optimizer = adam if is_adam else torch.optim.SGD(masters, 100 * RATE, momentum=0.9)
        for _ in range(STEPS):
            for master, gradient in zip(masters, _backward(whole, x, y).values(), strict=True):
                master.grad = gradient.to(master.dtype)
            optimizer.step()
            for parameter, master in zip(whole.parameters(), masters, strict=True):
                parameter.detach().copy_(master)
        return result(whole, dtype)

    _zero_1(trial, sharded := model(trial.dtype), x, y, is_adam)
    return result(sharded, trial.dtype), reference


@subject(
    "a step is skipped",
    "the last rank's shard is not gathered",
    "a shard's last elements are not stepped",
    "the step count starts at two",
    "decay is added to the gradient",
)
def weights_after_zero_adam(trial: Trial) -> Result:
    return _trained(trial, is_adam=True, as_an_update=False)


@subject("no division by the world size", "a step is skipped", "the state is lost between steps")
def weights_after_zero_sgd(trial: Trial) -> Result:
    return _trained(trial, is_adam=False, as_an_update=False)


@subject("a step is skipped")
def update_of_zero_adam(trial: Trial) -> Result:
    return _trained(trial, is_adam=True, as_an_update=True)
