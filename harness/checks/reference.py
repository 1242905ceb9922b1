"""Computes a step outside the engine: the float64 truth, and real DDP under the same recipe."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.checks.bench import Bench
from harness.checks.team import Team
from harness.checks.training import copied
from harness.engines.protocol import Tensors
from harness.engines.recipe import Recipe
from harness.judge.calibrated import Pass
from harness.judge.causes import sampled_positions
from harness.workload.objective import Batch, cast_floats


class _Replica:
    """The plain model, set to an engine's weights before each step. Every rank gets the result."""

    def __init__(
        self,
        bench: Bench,
        recipe: Recipe,
        weights: torch.dtype,
        buffers: torch.dtype,
        team: Team | None = None,
    ) -> None:
        self.bench = bench
        self.team = team or Team.of(bench, None)
        self.recipe = recipe
        # Mostly recomputing changes nothing but the time, and DDP can refuse the reentrant kind.
        recompute = bench.case.recompute and bench.traits.recomputing_shows
        self.module = bench.model.build(0, recompute).to(bench.env.device)
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(weights)
        for buffer in self.module.buffers():
            buffer.data = cast_floats(buffer.data, buffers)
        self.trainable = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        self._parameters = dict(self.module.named_parameters())
        self.sizes = [parameter.numel() for parameter in self.trainable.values()]

    @torch.no_grad()
    def load(self, masters: Tensors, buffers: Tensors) -> None:
        for name, parameter in self._parameters.items() if self.team.computes else ():
            parameter.copy_(masters[name].to(self.recipe.weights))
        for name, buffer in self.module.named_buffers():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.copy_(buffers[name])

    def each(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Yields the micro-batches, with gradients cleared and buffers shared as declared."""
        shares_buffers = self.recipe.broadcasts_buffers and self.bench.traits.running_stats
        for index, batch in enumerate(batches if self.team.computes else ()):
            if shares_buffers and (index == 0 or not self.bench.case.no_sync):
                for buffer in self.module.buffers():
                    dist.broadcast(buffer, 0)
            for parameter in self.trainable.values():
                parameter.grad = None
            yield batch

    def flat(self, gradients: dict[str, Tensor | None]) -> Tensor:
        pieces = [
            torch.zeros_like(parameter) if (gradient := gradients.get(name)) is None else gradient
            for name, parameter in self.trainable.items()
        ]
        return torch.cat([piece.flatten() for piece in pieces])

    def flat_gradient(self) -> Tensor:
        return self.flat({name: parameter.grad for name, parameter in self.trainable.items()})

    def by_name(self, flat: Tensor) -> Tensors:
        pieces = zip(self.trainable.items(), flat.cpu().split(self.sizes), strict=True)
        return {name: piece.view(parameter.shape) for (name, parameter), piece in pieces}

    def sum_over_ranks(self, sums: Tensor, losses: list[float]) -> list[float]:
        """In place, as if every rank had computed. Returns the losses of this rank's replica."""
        if self.team.stands_for == 1:
            dist.all_reduce(sums)
            return losses
        placement = self.team.placement
        mean_losses = sums.new_zeros(placement.data_size)
        if self.team.computes:
            mean_losses[placement.data_rank] = sum(losses) / len(losses)
        both = torch.cat([mean_losses, sums.flatten() * self.team.stands_for])
        dist.all_reduce(both)
        sums.copy_(both[placement.data_size :].view_as(sums))
        return [both[placement.data_rank].item()]

    def finish(self, gradient: Tensor, losses: list[float]) -> Pass:
        buffers = copied(dict(self.module.named_buffers()))
        return Pass(self.by_name(gradient), sum(losses) / len(losses), buffers)


class TruthResult(NamedTuple):
    result: Pass
    absolute: Tensors  # the mean absolute micro-batch gradient
    used: set[str]  # the parameters that got a gradient on some rank


class Truth(_Replica):
    def __init__(self, bench: Bench, recipe: Recipe, team: Team | None = None) -> None:
        super().__init__(bench, recipe, torch.float64, torch.float64, team)
        ends = itertools.accumulate(self.sizes)
        sampled = [end - n + sampled_positions(n) for end, n in zip(ends, self.sizes, strict=True)]
        self._sampled = torch.cat(sampled).to(bench.env.device)
        self._sample_sizes = list(map(len, sampled))
        self._shares = torch.empty(0)

    def shares(self, name: str) -> Tensor:
        """Samples of the last run's terms: (data-parallel ranks, micro-batches, samples)."""
        return self._shares.split(self._sample_sizes, dim=2)[list(self.trainable).index(name)]

    def run(self, batches: Sequence[Batch]) -> TruthResult:
        objective = self.bench.model.objective(self.bench.env.device, torch.float64)
        grid = (self.team.placement.data_size, len(batches), len(self._sampled))
        sizes = [sum(self.sizes), sum(self.sizes), len(self.sizes), math.prod(grid)]
        sums = torch.zeros(sum(sizes), dtype=torch.float64, device=self.bench.env.device)
        total, absolute, uses, shares = sums.split(sizes)
        shares = shares.view(grid)
        for index, batch in enumerate(self.each(batches)):
            try:
                objective(self.module, cast_floats(batch, torch.float64)).backward()
            except RuntimeError as error:
                raise RuntimeError("the plain model does not run in float64") from error
            gradient = self.flat_gradient()
            shares[self.team.placement.data_rank, index] = gradient[self._sampled]
            total += gradient
            absolute += gradient.abs()
            uses += uses.new_tensor([p.grad is not None for p in self.trainable.values()])
        losses = self.sum_over_ranks(sums, objective.take_losses())
        sums /= len(batches) * self.bench.env.world_size
        self._shares = shares.to("cpu", copy=True)
        used = {name for name, share in zip(self.trainable, uses.tolist(), strict=True) if share}
        return TruthResult(self.finish(total, losses), self.by_name(absolute), used)


class BaselineResult(NamedTuple):
    result: Pass
    unreduced: Tensors
    peak: float  # no order of summing the scaled gradients could give a larger element


class Baseline(_Replica):
    def __init__(self, bench: Bench, recipe: Recipe, team: Team | None = None) -> None:
        super().__init__(bench, recipe, recipe.weights, recipe.buffers, team)
        self._local: dict[str, Tensor | None] = {}
        if not self.team.computes:
            return
        for name, parameter in self.trainable.items():
            parameter.register_hook(functools.partial(_keep, self._local, name))
        self.ddp = self.wrap(self.module)
        if recipe.reduction != recipe.weights:
            self.ddp.register_comm_hook((recipe.reduction, self.team.group), _average_in)

    def wrap(self, module: nn.Module) -> DistributedDataParallel:
        # Buffers follow the recipe, in `each`. The argument for this has changed its name.
        buffers = [name for name, _ in module.named_buffers()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, buffers)
        return DistributedDataParallel(
            module, process_group=self.team.group, find_unused_parameters=self.bench.traits.unused
        )

    def run(
        self, batches: Sequence[Batch], loss_weight: float, loss_scale: float
    ) -> BaselineResult:
        recipe, device = self.recipe, self.bench.env.device
        objective = self.bench.model.objective(device)
        objective.weight = loss_weight
        total = torch.zeros(sum(self.sizes), dtype=recipe.accumulation, device=device)
        # The local gradients, their absolute values, and DDP's for the ranks that stood by.
        rows = 2 if self.team.stands_for == 1 else 3
        sums = torch.zeros(rows, sum(self.sizes), dtype=torch.float64, device=device)
        for batch in self.each(batches):
            self._local.clear()
            with torch.autocast(device.type, recipe.compute, recipe.autocast):
                loss = objective(self.ddp, batch)
            (loss * loss_scale / len(batches)).backward()
            total += self.flat_gradient().to(recipe.accumulation)
            local = self.flat(self._local).double()
            sums[:2] += torch.stack([local, local.abs()])
        if self.bench.env.rank == 0:
            sums[2:] = total.double() / self.team.stands_for
        losses = self.sum_over_ranks(sums, objective.take_losses())
        total = total.double() if self.team.computes else sums[2]
        return BaselineResult(
            self.finish(total / loss_scale, losses),
            self.by_name(sums[0] / (loss_scale * self.bench.env.world_size)),
            sums[1].max().item() * len(batches),
        )


def _keep(store: dict[str, Tensor | None], name: str, gradient: Tensor) -> None:
    store[name] = gradient.clone()


def _average_in(
    state: tuple[torch.dtype, dist.ProcessGroup | None], bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    dtype, group = state
    share = bucket.buffer().to(dtype) / dist.get_world_size(group)
    reduced = dist.all_reduce(share, group=group, async_op=True).get_future()
    return reduced.then(lambda done: bucket.buffer().copy_(done.value()[0]))
