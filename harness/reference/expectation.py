"""What one step should compute, from the engine's own weights: the truth, and DDP's noise."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from harness.collectives.messages import summed
from harness.judge.calibrated import Noise, Reference
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import Gap, distance, smallest_step
from harness.judge.trace import Moment
from harness.reference.baseline import Baseline, BaselineResult
from harness.reference.cast_buffers import cast_figures, rounded_buffers
from harness.reference.computing_ranks import ComputingRanks
from harness.reference.context import NothingMoreToLearn
from harness.reference.gradient_sums import distances
from harness.reference.replica import Start
from harness.reference.setup import Setup
from harness.reference.truth import Truth, TruthResult
from harness.workload.traits import REMEMBERS

# Loss weights are powers of two, which change no rounding. Beyond these they leave fp16's range.
FP16_LOSS_WEIGHT_EXPONENTS = (-8, 4)
JITTERED_RUNS = 2


class Expectation(NamedTuple):
    reference: Reference
    loss_weight: float
    used: set[str]
    may_overflow: bool
    ddp: BaselineResult | None  # unless the model is heavy
    shares: Callable[[list[str]], dict[str, Tensor]]  # as in `Evidence`; all ranks must call it


class Expectations:
    def __init__(self, setup: Setup) -> None:
        self._setup, context, recipe = setup, setup.context, setup.recipe
        self._computing = ComputingRanks.of(setup)
        self.truth = Truth(setup, self._computing)
        self.baseline = Baseline(setup, self._computing)
        self._dtypes = (recipe.coarsest, recipe.compute, recipe.reduction, recipe.accumulation)
        self._eps = max(torch.finfo(dtype).eps for dtype in self._dtypes)
        self._summands = context.case.accumulate * context.case.world_size
        # A split model rounds otherwise than DDP, which can flip a ReLU; the registry's models
        # are smooth. And a truth in fp32 rounds just as DDP does, so shows none of its noise.
        is_split = setup.placement.data_size != context.env.world_size
        self._jitters = not context.model.is_built_in and (is_split or not context.traits.float64)
        if self._jitters and context.traits.remembers:
            context.trace.doubts.append(f"the model {REMEMBERS}")
            raise NothingMoreToLearn

    def expect(self, step: int, before: Snapshot) -> Expectation | None:
        """None if the true gradient is not finite."""
        context, start = self._setup.context, Start(before.weights, before.buffers)
        truth = self.truth.run(start, step)
        if not math.isfinite(truth.norm):
            return None
        weight = self._steer(step, truth.norm)
        for gradient in truth.gradients.values() if weight != 1 else ():
            gradient *= weight

        ddp = self.baseline.run(start, step, weight, before.loss_scale)
        jitter = self._jitter(start, step, weight, before.loss_scale, ddp) if self._jitters else {}
        reference = Reference(
            gradients=truth.gradients,
            noise=self._noise(truth, weight, ddp, jitter, before.loss_scale),
            truth=truth.forward,
            baseline=ddp.forward,
            eps=self._eps,
            clip=context.case.clip,
            loss_jitter=jitter.get("", 0.0),
        )
        if step == 1 and rounded_buffers(self._setup):
            figures = cast_figures(self._setup, self._computing, start, reference, weight)
            context.trace.figures.append((Moment(step, "training"), figures))
        for name in truth.gradients if context.traits.heavy else ():
            # That rounding is a small part of the least noise, and frees memory for the engine.
            truth.gradients[name] = truth.gradients[name].float()
        # No order of summing the scaled gradients could give a larger element.
        peak = truth.peak * weight * before.loss_scale * self._summands
        fits = peak < min(torch.finfo(dtype).max for dtype in self._dtypes)
        return Expectation(
            reference,
            weight,
            truth.used,
            may_overflow=not (fits and math.isfinite(reference.baseline_norm)),
            ddp=None if context.traits.heavy else ddp,
            shares=lambda names: {n: weight * s for n, s in self.truth.shares(names).items()},
        )

    def _noise(
        self,
        truth: TruthResult,
        weight: float,
        ddp: BaselineResult,
        jitter: dict[str, float],
        loss_scale: float,
    ) -> dict[str, Noise]:
        own = {}
        for name, true in truth.gradients.items():
            gap = Gap.of(ddp.gradients[name], true)
            unreduced = distance(ddp.unreduced[name], true) ** 2 if ddp.unreduced else gap.squared
            own[name] = (*gap, unreduced)
        sums, noise = summed(own), {}
        # What one element can lose to the dtypes' smallest step.
        underflow = max(map(smallest_step, self._dtypes)) * self._summands / 2 / loss_scale
        for name in filter(sums.__contains__, truth.magnitudes):
            magnitude, elements = (
                weight * truth.magnitudes[name],
                self._setup.layout.shapes[name].numel(),
            )
            floor = self._eps / 2 * magnitude + underflow * math.sqrt(elements)
            *whole_gap, unreduced = sums[name]
            noise[name] = Noise(
                magnitude, Gap(*whole_gap), max(floor, jitter.get(name, 0.0)), math.sqrt(unreduced)
            )
        return noise

    def _steer(self, step: int, gradient_norm: float) -> float:
        """A loss weight that puts steps above and below the clipping threshold in turn."""
        case = self._setup.context.case
        if case.clip is None or gradient_norm == 0:
            return 1.0
        side = 1 if step % 2 else -1
        exponent = round(math.log2(case.clip / gradient_norm)) + side
        least, most = FP16_LOSS_WEIGHT_EXPONENTS if case.precision == "fp16" else (-20, 20)
        return 2.0 ** min(max(exponent, least), most)

    def _jitter(
        self, start: Start, step: int, weight: float, loss_scale: float, usual: BaselineResult
    ) -> dict[str, float]:
        """How far the baseline moves when its weights are rounded otherwise. "" is its loss."""
        largest: dict[str, float] = {}
        for seed in range(JITTERED_RUNS):
            other = self.baseline.run(start._replace(jitter_seed=seed), step, weight, loss_scale)
            moves = distances(other.gradients, usual.gradients)
            for name, move in (moves | {"": abs(other.forward.loss - usual.forward.loss)}).items():
                if math.isfinite(move):
                    largest[name] = max(largest.get(name, 0.0), move)
        return largest
