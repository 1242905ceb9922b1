"""A step's true gradient: in float64, without DDP, one micro-batch at a time."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from harness.collectives.messages import from_all_ranks
from harness.engines.recipe import Recipe
from harness.judge.calibrated import Forward
from harness.judge.diagnosis import sampled_positions
from harness.judge.tensors import norm
from harness.judge.verdict import CannotJudge
from harness.reference.computing_ranks import ComputingRanks
from harness.reference.gradient_sums import GradientSums
from harness.reference.replica import Outbox, Replica, Start
from harness.reference.setup import Setup
from harness.workload.objective import cast_floats
from harness.workload.out_of_memory import stop_if_out_of_memory
from harness.workload.user_files import described


class TruthResult(NamedTuple):
    forward: Forward
    gradients: dict[str, Tensor]  # the slices that this rank judges
    # The rest is of whole tensors, and alike on every rank.
    norm: float
    magnitudes: dict[str, float]  # the norm of the mean absolute micro-batch gradient
    peak: float  # the largest element of any such mean
    used: set[str]  # the parameters that got a gradient on some rank


class _Samples(Outbox):
    def __init__(self) -> None:
        self.micro_batch = 0
        self.taken: dict[str, list[tuple[int, Tensor]]] = {}

    def take_gradient(self, name: str, positions: Tensor, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is not None:  # as it is for an output that the loss does not use
            self.taken.setdefault(name, []).append((self.micro_batch, gradient.take(positions)))
            self.put("terms", name, gradient)


class Truth(Replica):
    """It is computed in fp32 for a model that has no float64."""

    def __init__(self, setup: Setup, computing: ComputingRanks) -> None:
        self._dtype = dtype = torch.float64 if setup.context.traits.float64 else torch.float32
        casts = Recipe(compute=dtype, reduction=dtype, accumulation=dtype, buffers=dtype)
        super().__init__(setup, casts, computing)
        self._samples = _Samples()
        for name, parameter in self.trainable.items():
            positions = sampled_positions(parameter.numel()).to(self.context.env.device)
            hook = functools.partial(self._samples.take_gradient, name, positions)
            parameter.register_post_accumulate_grad_hook(hook)

    def run(self, start: Start, step: int) -> TruthResult:
        objective = self.context.model.objective(self.context.env.device, self._dtype)
        sizes = self.judged_sizes(start)
        totals, absolutes = GradientSums(sizes, torch.float64), GradientSums(sizes, torch.float32)

        def add(name: str, values: Tensor) -> None:
            totals.add(name, values)
            absolutes.add(name, values, absolute=True)

        self._samples.delivery = delivery = self.delivery(start, terms=add)
        self._samples.taken.clear()
        for index, batch in self.micro_batches(start, step, delivery):
            self._samples.micro_batch = index
            try:
                if batch is not None:
                    objective(self.module, cast_floats(batch, self._dtype)).backward()
            except Exception as error:
                stop_if_out_of_memory(error, f"computing the true gradient in {self._dtype}")
                problem = f"the model fails in plain torch, without any engine: {described(error)}"
                raise CannotJudge(problem) from None
        forward = self.forward(objective.take_losses(), delivery)
        self._samples.delivery = None
        return self._summed_up(forward, totals.take(self._terms), absolutes.take(self._terms))

    def shares(self, names: list[str]) -> dict[str, Tensor]:
        """Samples of the last run's terms: (data-parallel ranks, micro-batches, samples)."""
        grid = self.setup.placement.data_size, self.context.case.accumulate
        counts = {name: len(sampled_positions(self.trainable[name].numel())) for name in names}
        shares = {n: torch.zeros(*grid, count, dtype=torch.float64) for n, count in counts.items()}
        own = {name: self._samples.taken.get(name, []) for name in names}
        for data_rank, taken in from_all_ranks((self.setup.placement.data_rank, own)):
            for name, samples in taken.items():
                for micro_batch, sample in samples:
                    shares[name][data_rank, micro_batch] += sample.cpu() / self._terms
        return shares

    @property
    def _terms(self) -> int:
        return self.context.case.accumulate * len(self.computing.ranks)

    def _summed_up(
        self, forward: Forward, gradients: dict[str, Tensor], absolutes: dict[str, Tensor]
    ) -> TruthResult:
        own = {
            n: (norm(g), norm(absolutes[n]), absolutes[n].max().item())
            for n, g in gradients.items()
        }
        total, peak, magnitudes, used = 0.0, 0.0, dict.fromkeys(self.trainable, 0.0), set()
        for sizes, names in from_all_ranks((own, [*self._samples.taken])):
            used.update(names)
            for name, (size, magnitude, largest) in sizes.items():
                total, peak = math.hypot(total, size), max(peak, largest)
                magnitudes[name] = math.hypot(magnitudes[name], magnitude)
        return TruthResult(forward, gradients, total, magnitudes, peak, used)
