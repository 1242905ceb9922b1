"""Computes a step outside the engine: the float64 truth, and real DDP under the same recipe."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.checks.bench import Bench
from harness.checks.casts import broken_by_casts, cast_as_the_engine_does
from harness.checks.gradient_sums import GradientSums
from harness.checks.team import Team
from harness.checks.training import copied
from harness.engines.protocol import Tensors
from harness.engines.recipe import Recipe
from harness.judge.calibrated import Pass
from harness.judge.causes import sampled_positions
from harness.judge.tensors import rounded
from harness.judge.verdict import CannotJudge
from harness.workload.buffers import load_buffers
from harness.workload.objective import Batch, cast_floats
from harness.workload.user_files import described


class _Replica:
    """The plain model, set to an engine's weights before each step."""

    def __init__(self, bench: Bench, recipe: Recipe, casts: Recipe, team: Team | None) -> None:
        """`recipe` is the engine's, and `casts` has the dtypes that this one computes in."""
        self.bench = bench
        self.team = team or Team.of(bench, None)
        self.recipe = recipe
        self.dtype = casts.weights
        # Mostly recomputing changes nothing but the time, and DDP can refuse the reentrant kind.
        recompute = bench.case.recompute and bench.traits.recomputing_shows
        plain = bench.model.build(0, recompute).to(bench.env.device)
        self.module = cast_as_the_engine_does(plain, casts)
        self._parameters = dict(self.module.named_parameters())
        self.trainable = {n: p for n, p in self._parameters.items() if p.requires_grad}
        self.sums = GradientSums({n: p.shape for n, p in self.trainable.items()}, bench.env.device)

    @torch.no_grad()
    def load(
        self,
        masters: Mapping[str, Tensor],
        buffers: Mapping[str, Tensor],
        jitter_seed: int | None = None,
        kept: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Rounds them as the engine does, but for the buffers that are `kept`.

        With `jitter_seed`, each weight moves by up to one rounding of the forward pass.
        """
        self.bench.tidy()
        draw = None if jitter_seed is None else torch.Generator().manual_seed(jitter_seed)
        for name, parameter in self._parameters.items() if self.team.computes else ():
            weight = masters[name]
            if draw is not None:
                eps = torch.finfo(self.recipe.compute).eps
                weight = weight + weight * torch.empty(weight.shape).uniform_(
                    -eps, eps, generator=draw
                )
            if self.bench.traits.heavy:
                parameter.data = parameter.new_empty(parameter.shape)
            parameter.copy_(weight.to(self.recipe.weights_of(name)))
        load_buffers(self.module, {**rounded(buffers, self.recipe.buffers_of), **(kept or {})})

    def unload(self) -> None:
        """A heavy model's weights take no memory between its passes."""
        for parameter in self._parameters.values() if self.bench.traits.heavy else ():
            parameter.data = parameter.new_empty(()).expand(parameter.shape)
        self.bench.tidy()

    def each(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Yields the micro-batches, with buffers shared as declared."""
        shares_buffers = self.recipe.broadcasts_buffers and self.bench.traits.running_stats
        for index, batch in enumerate(batches if self.team.computes else ()):
            if shares_buffers and (index == 0 or not self.bench.case.no_sync):
                for buffer in self.module.buffers():
                    dist.broadcast(buffer, 0)
            yield batch

    def average_over_ranks(self, losses: list[float], divisor: float) -> float:
        """Returns the mean loss of this rank's replica, which starts `sums.extra`."""
        self.unload()
        place = self.team.placement.data_rank
        own = sum(losses) / len(losses) if self.team.computes else 0.0
        divisor *= self.bench.env.world_size // self.team.stands_for
        self.sums.extra[place] = own
        self.sums.sum_over_ranks(divisor)
        return own if self.team.computes else self.sums.extra[place].item() * divisor

    def finish(self, gradients: Tensors, loss: float) -> Pass:
        return Pass(gradients, loss, copied(dict(self.module.named_buffers())))


class TruthResult(NamedTuple):
    result: Pass
    absolute: Tensors  # the mean absolute micro-batch gradient
    used: set[str]  # the parameters that got a gradient on some rank


class Truth(_Replica):
    """Every rank gets the result. It is computed in fp32 for a model that has no float64."""

    def __init__(self, bench: Bench, recipe: Recipe, team: Team | None = None) -> None:
        dtype = torch.float64 if bench.traits.float64 else torch.float32
        casts = Recipe(compute=dtype, reduction=dtype, accumulation=dtype, buffers=dtype)
        super().__init__(bench, recipe, casts, team)
        self._samples: Tensors = {}  # of the micro-batch at hand
        self._sample_sizes = []
        for name, parameter in self.trainable.items():
            positions = sampled_positions(parameter.numel()).to(bench.env.device)
            self._sample_sizes.append(len(positions))
            hook = functools.partial(_take_gradient, self.sums, self._samples, name, positions)
            parameter.register_post_accumulate_grad_hook(hook)
        self._shares = torch.empty(0)
        self.unload()

    def shares(self, name: str) -> Tensor:
        """Samples of the last run's terms: (data-parallel ranks, micro-batches, samples)."""
        return self._shares.split(self._sample_sizes, dim=2)[list(self.trainable).index(name)]

    def run(self, batches: Sequence[Batch]) -> TruthResult:
        objective = self.bench.model.objective(self.bench.env.device, self.dtype)
        placement = self.team.placement
        grid = (placement.data_size, len(batches), sum(self._sample_sizes))
        sizes = [placement.data_size, len(self.trainable), math.prod(grid)]
        self.sums.start(sum(sizes))
        _, uses, shares = self.sums.extra.split(sizes)
        shares = shares.view(grid)
        for index, batch in enumerate(self.each(batches)):
            self._samples.clear()
            try:
                objective(self.module, cast_floats(batch, self.dtype)).backward()
            except Exception as error:
                problem = f"the model fails in plain torch, without any engine: {described(error)}"
                raise CannotJudge(problem) from None
            uses += uses.new_tensor([name in self._samples for name in self.trainable])
            places = shares[placement.data_rank, index].split(self._sample_sizes)
            for name, place in zip(self.trainable, places, strict=True):
                if name in self._samples:
                    place.copy_(self._samples[name])
        loss = self.average_over_ranks(objective.take_losses(), len(batches))
        self._shares = shares.to("cpu", copy=True)
        used = {name for name, share in zip(self.trainable, uses.tolist(), strict=True) if share}
        total, absolute = self.sums.take()
        return TruthResult(self.finish(total, loss), absolute, used)


def _take_gradient(
    sums: GradientSums, samples: Tensors, name: str, positions: Tensor, parameter: Tensor
) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is not None:
        sums.add(name, gradient)
        sample = gradient.take(positions)
        samples[name] = samples[name] + sample if name in samples else sample


class BaselineResult(NamedTuple):
    result: Pass  # with no gradients on a rank that another stands for
    unreduced: Tensors
    peak: float  # no order of summing the scaled gradients could give a larger element


class Baseline(_Replica):
    def __init__(self, bench: Bench, recipe: Recipe, team: Team | None = None) -> None:
        super().__init__(bench, recipe, recipe, team)
        if self.team.computes:
            for name, parameter in self.trainable.items():
                parameter.register_hook(functools.partial(self.sums.add, name))
            self.ddp = self.wrap(self.module)
            if recipe.reduction != recipe.weights:
                self.ddp.register_comm_hook((recipe.reduction, self.team.group), _average_in)
        self.unload()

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
        self.sums.start(self.team.placement.data_size)
        totals: Tensors = {}
        for batch in self.each(batches):
            try:
                with torch.autocast(device.type, recipe.compute, recipe.autocast):
                    loss = objective(self.ddp, batch)
            except (RuntimeError, AssertionError) as error:
                if recipe.compute == torch.float32:
                    problem = f"the model fails under plain DDP too: {described(error)}"
                    raise CannotJudge(problem) from error
                raise broken_by_casts(self.bench.case.engine, recipe, described(error)) from error
            (loss * loss_scale / len(batches)).backward()
            self._move_gradients_to(totals)
        mean_loss = self.average_over_ranks(objective.take_losses(), loss_scale)
        summands = len(batches) * self.bench.env.world_size
        peak = self.sums.largest_absolute() * loss_scale * summands
        unreduced, _ = self.sums.take()
        for name, parameter in self.trainable.items() if self.team.computes else ():
            total = totals[name] if name in totals else torch.zeros(parameter.shape)
            totals[name] = total.to("cpu", torch.float32).div_(loss_scale)
        return BaselineResult(self.finish(totals, mean_loss), unreduced, peak)

    def _move_gradients_to(self, totals: Tensors) -> None:
        for name, parameter in self.trainable.items():
            if parameter.grad is not None:
                gradient, parameter.grad = parameter.grad.to(self.recipe.accumulation), None
                totals[name] = totals[name].add_(gradient) if name in totals else gradient


def _average_in(
    state: tuple[torch.dtype, dist.ProcessGroup | None], bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    dtype, group = state
    share = bucket.buffer().to(dtype) / dist.get_world_size(group)
    reduced = dist.all_reduce(share, group=group, async_op=True).get_future()
    return reduced.then(lambda done: bucket.buffer().copy_(done.value()[0]))
