"""Makes one element of one gradient non-finite, through the model and not through the engine.

The owner of the parameter passes its output through a function that also takes the parameter.
So the value comes out of autograd as a real overflow would, before any engine's hook sees it.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.checks.training import Training


@dataclass(frozen=True)
class Poison:
    """Places are shares, from 0 for the first to 1 for the last."""

    value: float
    rank: float
    tensor: float
    element: float
    micro_batch: float


class _Target(NamedTuple):
    name: str
    rank: int
    data_rank: int
    earlier_calls: int  # of its owner, in the micro-batches before the chosen one


@dataclass
class Planted:
    name: str
    description: str
    fired: bool = False  # on this rank


def at_share(share: float, count: int) -> int:
    return min(int(share * count), count - 1)


@contextlib.contextmanager
def poisoned(run: Training, step: int, poison: Poison) -> Iterator[Planted]:
    env = run.bench.env
    rank = at_share(poison.rank, env.world_size)
    chosen = [_choose(run, step, poison) if env.rank == rank else None]
    dist.broadcast_object_list(chosen, rank)
    target = chosen[0]
    assert target is not None
    path, _, attribute = target.name.rpartition(".")
    micro_batch = at_share(poison.micro_batch, run.bench.case.accumulate) + 1
    planted = Planted(
        target.name, f"{poison.value} in {target.name}, rank {rank}, micro-batch {micro_batch}"
    )
    calls = 0

    def spoil(local: Tensor) -> None:
        nonlocal calls
        calls += 1
        # Ranks that each hold the whole of a model-parallel replica's tensor overflow together.
        whole = local.shape == run.layout.shapes[target.name]
        ours = env.rank == rank or (whole and run.engine.placement.data_rank == target.data_rank)
        if ours and calls == target.earlier_calls + 1 and local.numel():
            local.view(-1)[at_share(poison.element, local.numel())] = poison.value
            planted.fired = True

    def tap(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        # The clone is an ordinary use of the parameter, which engines that gather on use can see.
        return _Tap.apply(output, getattr(module, attribute).clone(), spoil)

    # Every rank taps, so that all have the same graph and reduce in the same order.
    with contextlib.ExitStack() as hooks:
        if path in run.engine.modules:
            hooks.enter_context(run.engine.modules[path].register_forward_hook(tap, prepend=True))
        yield planted


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, parameter: Tensor, spoil: Any) -> Tensor:
        context.gradient = torch.zeros_like(parameter, memory_format=torch.contiguous_format)
        context.spoil = spoil
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        gradient = context.gradient
        context.spoil(gradient.to_local() if isinstance(gradient, DTensor) else gradient)
        return gradients[0], gradient, None


def _choose(run: Training, step: int, poison: Poison) -> _Target:
    """Runs the plain model to see whose parameters the chosen micro-batch reaches here."""
    bench = run.bench
    model = bench.model.build(0).to(bench.env.device, run.recipe.weights)
    calls: Counter[str] = Counter()
    for path, module in model.named_modules():
        module.register_forward_hook(
            lambda _, __, output, path=path: calls.update([path] * isinstance(output, Tensor))
        )
    objective = bench.model.objective()
    for batch in run.batches(step)[: at_share(poison.micro_batch, bench.case.accumulate) + 1]:
        earlier = calls.copy()
        with torch.no_grad():
            objective(model, batch)

    owners = {name: name.rpartition(".")[0] for name in run.layout.trainable}
    reached = [
        n for n, path in owners.items() if path in run.engine.modules and (calls - earlier)[path]
    ]
    if not reached:
        raise LookupError("no module with a trainable parameter returns a tensor on this rank")
    name = reached[at_share(poison.tensor, len(reached))]
    return _Target(name, bench.env.rank, run.engine.placement.data_rank, earlier[owners[name]])
