"""What one step should compute, from the engine's own weights: the truth, and DDP's noise."""

import dataclasses
import math
from typing import NamedTuple

import torch

from harness.checks.bench import NothingMoreToLearn
from harness.checks.cast_buffers import cast_figures, rounded_buffers
from harness.checks.judgeable import REMEMBERS
from harness.checks.reference import Baseline, Truth
from harness.checks.team import Team
from harness.checks.training import Training
from harness.judge.calibrated import Pass, Reference
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import distance, norm, smallest_step, total_norm
from harness.judge.trace import Moment

# Loss weights are powers of two, which change no rounding. Beyond these they leave fp16's range.
FP16_LOSS_WEIGHT_EXPONENTS = (-8, 4)
JITTERED_RUNS = 2


class Expectation(NamedTuple):
    reference: Reference  # with the truth's gradients on rank 0 alone, which judges them
    loss_weight: float
    used: set[str]
    may_overflow: bool


class References:
    def __init__(self, run: Training) -> None:
        bench, placement = run.bench, run.engine.placement
        self._team = team = Team.of(bench, placement)
        self._run = run
        self._truth = Truth(bench, run.recipe, team)
        self.baseline = Baseline(bench, run.recipe, team)
        # A split model rounds otherwise than DDP, which can flip a ReLU; the registry's models
        # are smooth. And a truth in fp32 rounds just as DDP does, so shows none of its noise.
        is_split = placement.data_size != bench.env.world_size
        self._jitters = not bench.model.is_built_in and (is_split or not bench.traits.float64)
        if self._jitters and bench.traits.remembers:
            bench.trace.doubts.append(f"the model {REMEMBERS}")
            raise NothingMoreToLearn

    def expect(self, step: int, before: Snapshot) -> Expectation | None:
        """None if the true gradient is not finite."""
        run, recipe, case = self._run, self._run.recipe, self._run.bench.case
        self._truth.load(before.masters, before.buffers)
        truth, absolute, used = self._truth.run(run.batches(step))
        size = total_norm(truth.gradients.values())
        if not math.isfinite(size):
            return None
        weight = self._steer(step, size)
        magnitudes = {name: weight * norm(value) for name, value in absolute.items()}
        del absolute
        if run.bench.env.rank > 0:
            truth = dataclasses.replace(truth, gradients={})
        elif weight != 1:
            for name in truth.gradients:
                truth.gradients[name] *= weight

        self.baseline.load(before.masters, before.buffers)
        baseline, unreduced, peak = self.baseline.run(run.batches(step), weight, before.loss_scale)
        errors = {name: distance(unreduced[name], true) for name, true in truth.gradients.items()}
        del unreduced
        dtypes = (recipe.compute, recipe.reduction, recipe.accumulation)
        summands = case.accumulate * case.world_size
        reference = Reference(
            truth=truth,
            baseline=baseline,
            magnitudes=magnitudes,
            unreduced=errors,
            eps=max(torch.finfo(dtype).eps for dtype in dtypes),
            underflow=max(map(smallest_step, dtypes)) * summands / 2 / before.loss_scale,
            clip=case.clip,
            shares=lambda name: weight * self._truth.shares(name),
            jitter=self._jitter(step, before, weight, baseline) if self._jitters else {},
        )
        if step == 1 and rounded_buffers(run):
            figures = cast_figures(run, self._team, before.masters, reference, weight)
            run.bench.trace.figures.append((Moment(step, "training"), figures))
        fits = peak < min(torch.finfo(dtype).max for dtype in dtypes)
        return Expectation(reference, weight, used, may_overflow=not fits)

    def _steer(self, step: int, gradient_norm: float) -> float:
        """A loss weight that puts steps above and below the clipping threshold in turn."""
        case = self._run.bench.case
        if case.clip is None or gradient_norm == 0:
            return 1.0
        side = 1 if step % 2 else -1
        exponent = round(math.log2(case.clip / gradient_norm)) + side
        least, most = FP16_LOSS_WEIGHT_EXPONENTS if case.precision == "fp16" else (-20, 20)
        return 2.0 ** min(max(exponent, least), most)

    def _jitter(self, step: int, before: Snapshot, weight: float, usual: Pass) -> dict[str, float]:
        largest = dict.fromkeys(["", *usual.gradients], 0.0)
        for seed in range(JITTERED_RUNS):
            self.baseline.load(before.masters, before.buffers, seed)
            other = self.baseline.run(self._run.batches(step), weight, before.loss_scale).result
            moves = {
                name: distance(other.gradients[name], g) for name, g in usual.gradients.items()
            }
            for name, move in (moves | {"": abs(other.loss - usual.loss)}).items():
                if math.isfinite(move):
                    largest[name] = max(largest[name], move)
        return largest
