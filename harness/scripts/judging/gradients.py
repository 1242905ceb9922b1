"""Holds the command's gradient to the baseline's at the same weights.

The noise is how far the baseline's own gradient moves when those weights move by one rounding.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.judge.tensors import Gap, norm, norm_rounding
from harness.judge.trace import NOISE_MARGIN, Bias, Drift, Figure, Fit
from harness.scripts.recording import Recording, Step

# Sums in fp32 round by their order, which moving the weights may leave as it is.
LEAST_NOISE = 4 * torch.finfo(torch.float32).eps
# One sample on the other side of a ReLU's corner changes less of the gradient than this.
LARGEST_CORNER = 0.2
# By whether it computes in 16 bits: the moves of the weights that look for corners, in roundings,
# and how much of what they change is allowed. In 16 bits larger ones would hide real faults.
CORNER_MOVES = {False: ((16, -16, 17, -17), 2.0), True: ((4, -4, 5, -5), 1.0)}
# A shard's norm is a shorter sum than the whole tensor's, and rounds by less.
CLIP_MARGIN = 2
# In roundings. Each command may have its 1/samples and 1/micro-batches in 16 bits.
CONSTANTS_ROUNDING = 1.5
LONGEST_FLAT_SHARD = 2**26
SMOOTH = 100  # roundings, that a gradient moves by at most while no corner is crossed
USUAL_NOISE = 0.05  # the same in 16 bits, as a share of the gradient


@dataclass
class StepGradients:
    step: Step
    other: Step  # the baseline's
    names: dict[str, str]  # by the command's, the baseline's
    gaps: dict[str, Gap] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    corners: dict[str, float] = field(default_factory=dict)  # allowed, after larger moves
    noise_drifts: dict[str, Drift] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.gaps = {name: Gap.of(*self.pair(name)) for name in self.names}
        self.size = math.sqrt(sum(gap.truth for gap in self.gaps.values()))
        self.error = math.sqrt(sum(gap.squared for gap in self.gaps.values()))

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        """A gradient that is missing counts as zero."""
        ours, theirs = self.step.gradient(name), self.other.gradient(self.names[name])
        present = theirs if ours is None else ours
        assert present is not None
        zeros = torch.zeros(1, dtype=present.dtype).expand(present.shape)
        return zeros if ours is None else ours, zeros if theirs is None else theirs

    def gaps_in(self, moved: Step) -> dict[str, Gap]:
        """Of another run of the baseline, from its first."""
        gaps = {}
        for name, theirs in self.names.items():
            there, here = moved.gradient(theirs), self.other.gradient(theirs)
            gaps[name] = Gap(0, 0, 0) if here is None or there is None else Gap.of(there, here)
        return gaps

    def clip_rounding(self) -> float:
        """By what share rounding may move the factor that it is clipped by, if it is clipped."""
        if not 0 < self.size < math.inf:
            return 0.0
        theirs = {name: self.pair(name)[1] for name in self.names}
        rounding = sum(
            norm_rounding(theirs[name], math.sqrt(gap.truth)) * gap.truth / self.size**2
            for name, gap in self.gaps.items()
        )
        # An engine may take the norm of a flat shard that is longer than any one tensor.
        shards = (shape for record in self.step.ranks.values() for shape in record.shards.values())
        longest = min(max(map(math.prod, shards), default=0), LONGEST_FLAT_SHARD)
        if longest > max(gradient.numel() for gradient in theirs.values()):
            flat = _first_elements(theirs.values(), longest)
            rounding = max(rounding, norm_rounding(flat, norm(flat)))
        is_seen = any(factor < 1 for s in (self.step, self.other) for factor in clip_factors(s))
        # Clipping that is written by hand shows by a norm that is a round number.
        off_round = abs(self.size / float(f"{self.size:.2g}") - 1)
        return rounding if is_seen or off_round <= CLIP_MARGIN * rounding + 1e-5 else 0.0

    @property
    def is_sharp(self) -> bool:
        """Whether a missing gradient would show."""
        return NOISE_MARGIN * math.hypot(*self.noise.values()) <= self.size


class Gradients:
    def __init__(self, run: Recording, baseline: Recording) -> None:
        self.eps = max(run.eps, baseline.eps)
        self.steps = [
            StepGradients(step, other, _names(step, other))
            for step, other in zip(run.steps, baseline.steps, strict=False)
            if not any(record.is_skipped for s in (step, other) for record in s.ranks.values())
        ]
        self._clip_rounding = CLIP_MARGIN * max(
            (own.clip_rounding() for own in self.steps), default=0
        )
        self._shares: dict[str, float] = {}
        self._is_coarse = self.eps > 1e-4
        self.corner_moves, self._corner_margin = CORNER_MOVES[self._is_coarse]

    @property
    def is_noisier_than_rounding(self) -> bool:
        """Then the noise is that of corners, or of numbers that each run draws anew."""
        usual = min(SMOOTH * self.eps, USUAL_NOISE)
        return any(math.hypot(*own.noise.values()) > usual * own.size for own in self.steps)

    def repeats_in(self, again: Recording, tolerance: float, steps: int | None = None) -> bool:
        """Whether a run that had the same weights in these first steps has the same gradients."""
        for own, there in itertools.islice(self._beside(again), steps):
            error = math.sqrt(sum(gap.squared for gap in own.gaps_in(there).values()))
            if error > tolerance * own.size:
                return False
        return True

    def measure_noise(self, moved: Recording, first_step: int) -> None:
        """The weights were moved from `first_step` on. Earlier steps borrow its noise."""
        measured = [pair for pair in self._beside(moved) if pair[0].step.number >= first_step]
        for own, there in measured:
            gaps = own.gaps_in(there)
            own.noise = {name: math.sqrt(gap.squared) for name, gap in gaps.items()}
            own.noise_drifts = {name: gap.drift() for name, gap in gaps.items()}
        lender = next((own for own, _ in measured if 0 < own.size < math.inf), None)
        for own in self.steps:
            if lender and own.step.number < first_step:
                own.noise = {n: each * own.size / lender.size for n, each in lender.noise.items()}
        # A tensor's noise is its worst over the run: one lucky step sets no bound.
        for own in self.steps:
            for name in own.names if own.is_sharp and 0 < own.size < math.inf else ():
                noise = max(own.noise.get(name, 0.0), self._floor(own, name))
                self._shares[name] = max(self._shares.get(name, 0.0), noise / own.size)

    def measure_corners(self, moved: Recording) -> None:
        for own, there in self._beside(moved):
            for name, gap in own.gaps_in(there).items():
                allowed = self._corner_margin * math.sqrt(gap.squared)
                own.corners[name] = max(own.corners.get(name, 0.0), allowed)

    def _beside(self, moved: Recording) -> Iterator[tuple[StepGradients, Step]]:
        there = {step.number: step for step in moved.taken}
        return ((own, there[own.step.number]) for own in self.steps if own.step.number in there)

    def _floor(self, own: StepGradients, name: str) -> float:
        """A gradient whose terms cancel has the rounding of its neighbours."""
        size = math.sqrt(own.gaps[name].truth)
        return max(self.eps * max(size, own.size / 100), LEAST_NOISE * max(size, own.size / 10))

    def figures(self, own: StepGradients) -> list[Figure]:
        return [
            Figure(
                "gradient",
                name,
                error=math.sqrt(gap.squared),
                allowance=own.corners.get(name, 0.0) + self._clip_rounding * math.sqrt(gap.truth),
                noise=self._shares.get(name, 0.0) * own.size,
                size=own.size,
                fit=gap.fit(),
                bias=Bias(
                    drift=gap.drift(),
                    rounding=own.noise_drifts.get(name),
                    allowed=CONSTANTS_ROUNDING * self.eps + self._clip_rounding,
                    eps=self.eps,
                ),
            )
            for name, gap in own.gaps.items()
        ]

    def wrong(self, own: StepGradients) -> dict[str, float]:
        """The bounds of the tensors that exceed them, the worst first."""
        bounds = {f: f.bound for f in self.figures(own)}
        wrong = [figure for figure, bound in bounds.items() if not figure.error <= bound]
        wrong.sort(key=lambda figure: bounds[figure] / figure.error)
        return {figure.tensor: bounds[figure] for figure in wrong}

    def may_be_at_a_corner(self, steps: Sequence[StepGradients]) -> bool:
        """Whether that could be all that is wrong in one of these steps."""
        wrong = [own for own in steps if self.wrong(own)]
        is_sporadic = len(wrong) <= max(1, len(steps) // 2)
        if self._is_coarse and not is_sporadic:  # its noise holds most corners
            return False
        # Corners that were crossed in nearly every step would have shown in the noise too.
        is_smooth = max(self._shares.values(), default=0.0) < SMOOTH * self.eps
        if is_smooth and len(wrong) >= max(4, len(steps) - 1):
            return False
        # Samples that are alike cross one together. That still leaves the later layers right.
        if is_sporadic and any(len(self.wrong(own)) < len(own.names) for own in wrong):
            return True
        return any(own.error < LARGEST_CORNER * own.size for own in wrong)

    def norm_figure(self, own: StepGradients) -> Figure | None:
        """Of the norm before clipping, where clipping has hidden it."""
        factors = [clip_factors(step) for step in (own.step, own.other)]
        if not all(factors) or min(map(min, factors)) >= 1 or not own.size:
            return None
        ours = math.sqrt(abs(sum(gap.distance(1, 0) ** 2 for gap in own.gaps.values())))
        ours, theirs = ours / statistics.mean(factors[0]), own.size / statistics.mean(factors[1])
        share = math.hypot(*(self._shares.get(name, 0.0) for name in own.names))
        allowance = (math.hypot(*own.corners.values()) / own.size + self._clip_rounding) * theirs
        # A norm in fp32 is a long sum, and rounds by more than its terms do.
        noise = max(share, 1e-4) * theirs
        fit = Fit.of_numbers(ours, theirs)
        return Figure("gradient norm", "", abs(ours - theirs), allowance, noise, theirs, fit=fit)


def _first_elements(tensors: Iterable[Tensor], count: int) -> Tensor:
    pieces = []
    for tensor in tensors:
        pieces.append(tensor.reshape(-1)[:count].float())
        count -= len(pieces[-1])
    return torch.cat(pieces)


def clip_factors(step: Step) -> list[float]:
    return [own.clip_factor for own in step.openings.values() if own.clip_factor]


def _names(step: Step, other: Step) -> dict[str, str]:
    """Either may know a tied parameter by another of its names."""
    ours, theirs = step.opening.first_names, other.opening.first_names
    names: dict[str, str] = {}
    for name, first in theirs.items():
        if name == first and name in ours:
            names[ours[name]] = name
    skipped = (step.before.of.keys() - step.stepped, other.before.of.keys() - other.stepped)
    return {
        name: its
        for name, its in names.items()
        if (name in step.gradients or its in other.gradients)
        and name not in skipped[0] | (step.opening.with_gradient - step.before.of.keys())
        and its not in skipped[1]
    }
