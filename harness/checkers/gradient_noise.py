"""Sets each step's gradient beside the baseline's, and finds how far rounding may move it.

Both had the same weights, so a correct command differs only by rounding. How much that is depends
on the model, and is measured: the baseline runs again with each weight moved by one rounding error,
and the change in its gradient is the noise. A tensor's noise is its worst over the steps, as a
share of the whole gradient, so that one lucky step sets no bound.

That fails in two ways. A baseline that draws new random numbers in each run would seem very noisy,
so it must first repeat itself from the same weights. And rounding may push a value across a corner,
such as a ReLU's, which changes the gradient by far more than the noise. Where that could be all
that is wrong, the baseline runs with larger moves, which cross the same corners.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checkers.base import Baseline, Rerun
from harness.checkers.reducing_optimizers import multiplied, reduction_factors
from harness.events.recording import Recording
from harness.events.steps import Step, WholeGradient
from harness.judge.bias import BiasTests
from harness.judge.tensors import Gap
from harness.judge.trace import NOISE_MARGIN, Bias, Drift, Figure, Fit
from harness.judge.verdict import CannotJudge

# Sums in fp32 round by their order, which moving the weights may leave as it is.
LEAST_NOISE = 4 * torch.finfo(torch.float32).eps
# In roundings. Each command may have its 1/samples and 1/micro-batches in 16 bits.
CONSTANTS_ROUNDING = 1.5
# A shard's norm is a shorter sum than the whole tensor's, and rounds by less.
CLIP_MARGIN = 2

# How far a gradient may be from itself when it is computed twice, in roundings. A GPU's atomic
# sums do not repeat.
REPEAT_ROUNDINGS_ON_GPUS, REPEAT_ROUNDINGS_ON_CPUS = 2, 1 / 8
LEAST_REPEAT_TOLERANCE = 1e-5
SMOOTH_ROUNDINGS = 100  # that a gradient moves by at most while no corner is crossed
USUAL_NOISE_IN_16_BITS = 0.05  # the same, as a share of the gradient
# One sample on the other side of a corner changes less of the gradient than this.
LARGEST_CORNER = 0.2

# The steps of a model with this many trained elements are dear, so its noise is first measured on
# a few. More steps could only widen the bound, so they are run only if something fails.
LARGE_MODEL, FEW_STEPS = 2**24, 3

_NOT_REPEATED = (
    "the baseline does not compute the same gradient twice from the same weights, so a fault "
    "cannot be told from its noise. Look for a generator without a seed, such as "
    "numpy.random.default_rng(), or for data whose order varies"
)


class CornerSearch(NamedTuple):
    # In roundings. A corner is crossed by a move or by its opposite, and each size has its own
    # direction, so the four give two chances.
    moves: tuple[int, ...]
    margin: float  # what the moves change is allowed so many times


# In 16 bits, larger moves would hide real faults.
CORNERS_IN_32_BITS = CornerSearch(moves=(16, -16, 17, -17), margin=2.0)
CORNERS_IN_16_BITS = CornerSearch(moves=(4, -4, 5, -5), margin=1.0)


def gap_between(ours: WholeGradient | None, theirs: WholeGradient | None) -> Gap:
    """From their sketches. A gradient that is missing counts as zero."""
    gap = Gap.of(*_or_zeros(ours, theirs))
    present = ours or theirs
    assert present is not None
    # The true norm is known exactly. Scaling all three sums alike keeps a common factor exact.
    scale = 1.0
    if theirs and theirs.norm and gap.truth and 0.5 < theirs.norm**2 / gap.truth < 2:
        scale = theirs.norm**2 / gap.truth
    return Gap(
        squared=scale * gap.squared,
        cross=scale * gap.cross,
        truth=scale * gap.truth,
        summed=(ours.total if ours else 0.0) - (theirs.total if theirs else 0.0),
        elements=present.elements,
    )


def _or_zeros(ours: WholeGradient | None, theirs: WholeGradient | None) -> tuple[Tensor, Tensor]:
    present = ours or theirs
    assert present is not None
    zeros = torch.zeros(1, dtype=present.sketch.dtype).expand(present.sketch.shape)
    return ours.sketch if ours else zeros, theirs.sketch if theirs else zeros


class StepPair:
    """A step of the command, and the baseline's from the same weights."""

    def __init__(self, ours: Step, theirs: Step) -> None:
        self.ours, self.theirs = ours, theirs
        self.match = ours.match(theirs)
        self.names = _shared_names(ours, theirs)  # by the command's, the baseline's
        self._factors = reduction_factors(ours, theirs, self.names)
        self.gaps = {name: gap_between(*self._gradients(name)) for name in self.names}
        self.size = math.sqrt(sum(gap.truth for gap in self.gaps.values()))
        self.error = math.sqrt(sum(gap.squared for gap in self.gaps.values()))
        self.noise: dict[str, float] = {}
        self.noise_drifts: dict[str, Drift] = {}
        self.corners: dict[str, float] = {}  # what is allowed for them

    def _gradients(self, name: str) -> tuple[WholeGradient | None, WholeGradient | None]:
        ours = multiplied(self.ours.gradient(name), self._factors.get(name, 1.0))
        return ours, self.theirs.gradient(self.names[name])

    def sketches(self, name: str) -> tuple[Tensor, Tensor]:
        return _or_zeros(*self._gradients(name))

    def gaps_in(self, rerun: Step) -> dict[str, Gap]:
        """Of another run of the baseline, from its first."""
        gaps = {}
        for name, their_name in self.names.items():
            again, first = rerun.gradient(their_name), self.theirs.gradient(their_name)
            gaps[name] = gap_between(again, first) if again and first else Gap(0, 0, 0)
        return gaps

    @property
    def has_a_size(self) -> bool:
        return 0 < self.size < math.inf

    @property
    def would_show_a_missing_gradient(self) -> bool:
        return NOISE_MARGIN * math.hypot(*self.noise.values()) <= self.size

    def clip_rounding(self) -> float:
        """By what share rounding may move the factor that it is clipped by, if it is clipped."""
        if not self.has_a_size:
            return 0.0
        rounding = 0.0
        for name, their_name in self.names.items():
            slices = [
                *self.ours.gradient_slices.get(name, {}).values(),
                *self.theirs.gradient_slices.get(their_name, {}).values(),
            ]
            worst = max(gradient.norm_rounding for gradient in slices)
            rounding += worst * self.gaps[name].truth / self.size**2
        events = (*self.ours.stepped, *self.theirs.stepped)
        rounding = max(rounding, *(event.flat_norm_rounding for event in events))
        factors = (*self.ours.clip_factors.values(), *self.theirs.clip_factors.values())
        # Clipping that is written by hand shows by a norm that is a round number.
        off_round = abs(self.size / float(f"{self.size:.2g}") - 1)
        is_clipped = any(f < 1 for f in factors) or off_round <= CLIP_MARGIN * rounding + 1e-5
        return rounding if is_clipped else 0.0


def _shared_names(ours: Step, theirs: Step) -> dict[str, str]:
    """Of the parameters to compare. Either side may know a tied one by another of its names."""
    our_first_names = ours.first_names
    names = {
        our_first_names[name]: name
        for name, first_name in theirs.first_names.items()
        if name == first_name and name in our_first_names
    }
    return {
        name: their_name
        for name, their_name in names.items()
        if name in ours.gradients or their_name in theirs.gradients
        if not _was_skipped(ours, name) and not _was_skipped(theirs, their_name)
        if not ours.has_unseen_gradient(name) and not theirs.has_unseen_gradient(their_name)
        # A gradient that no optimizer was given has not been recorded.
        if name in ours.before or name not in ours.with_gradient
    }


def _was_skipped(step: Step, name: str) -> bool:
    if name not in step.before or name in step.groups:
        return False
    # ColossalAI's ZeRO hands its optimizer only the weights that have a gradient.
    is_skipped = any(event.is_skipped for event in step.stepped if name in event.before)
    return is_skipped or step.after.digests(name) != step.before.digests(name)


class Calibration:
    """The pairs of steps that no loss scaler skipped, with the bounds of their tensors."""

    def __init__(
        self,
        run: Recording,
        baseline: Baseline,
        on_gpus: bool,
        share_noise: Callable[[Recording], None] = lambda moved: None,
    ) -> None:
        """`share_noise` is shown each run whose weights were moved by one rounding error."""
        self._baseline, self._share_noise = baseline, share_noise
        self.eps = max(run.eps, baseline.run.eps)
        self.pairs = [
            StepPair(ours, theirs)
            for ours, theirs in zip(run.steps, baseline.run.steps, strict=False)
            if not ours.skipping_ranks and not theirs.skipping_ranks
        ]
        self._is_16_bits = self.eps > 1e-4
        clip_roundings = (pair.clip_rounding() for pair in self.pairs)
        self._clip_rounding = CLIP_MARGIN * max(clip_roundings, default=0.0)
        roundings = REPEAT_ROUNDINGS_ON_GPUS if on_gpus else REPEAT_ROUNDINGS_ON_CPUS
        self._repeat_tolerance = max(roundings * self.eps, LEAST_REPEAT_TOLERANCE)
        self._noise_shares: dict[str, float] = {}
        self._wrong: dict[StepPair, dict[str, float]] = {}  # until the bounds next change

    def calibrate(self) -> None:
        """Runs the baseline as often as it takes. Raises `CannotJudge` if it does not repeat."""
        if not self.pairs:
            return
        elements = sum(gap.elements for gap in self.pairs[0].gaps.values())
        if elements >= LARGE_MODEL and len(self.pairs) > FEW_STEPS:
            self._measure_noise(self.pairs[:FEW_STEPS])
            if self._all_pass():
                return
        self._measure_noise(self.pairs)
        self._search_corners()
        if self._baseline.was_forked and not self._all_pass():
            first_wrong = next((pair for pair in self.pairs if self.wrong(pair)), self.pairs[0])
            self._require_a_repeat(up_to=first_wrong, is_fresh=True)

    def _all_pass(self) -> bool:
        if any(self.wrong(pair) for pair in self.pairs):
            return False
        figures = ((p.ours.moment, figure) for p in self.pairs for figure in self.figures(p))
        norms = filter(None, map(self.norm_figure, self.pairs))
        return all(norm.passes for norm in norms) and not any(BiasTests(figures).failures())

    def _measure_noise(self, pairs: Sequence[StepPair]) -> None:
        """The first step gets the same weights again, and borrows the noise of the next.

        Where the noise is large, all steps must repeat, as a script may add noise after a warm-up.
        """
        first, later, last_step = pairs[0], pairs[1:], pairs[-1].ours.number
        how = Rerun(
            purpose="for its noise",
            steps=last_step,
            jitter=self.eps,
            first_jittered_step=first.ours.number + 1,
        )
        has_later_steps = any(pair.size > 0 for pair in later)
        with self._baseline.rerun(how) as moved:
            if not (self._draws_the_same(moved, last_step) and self._is_repeated([first], moved)):
                raise CannotJudge(_NOT_REPEATED)
            if has_later_steps:
                self._note_noise(later, moved)
        if not has_later_steps:
            how = Rerun(purpose="for its noise", steps=last_step, jitter=self.eps)
            with self._baseline.rerun(how) as moved:
                self._note_noise(pairs, moved)
            self._pool_noise()
            return
        if lender := next((pair for pair in later if pair.has_a_size and pair.noise), None):
            scale = first.size / lender.size
            first.noise = {name: scale * noise for name, noise in lender.noise.items()}
        self._pool_noise()
        usual = min(SMOOTH_ROUNDINGS * self.eps, USUAL_NOISE_IN_16_BITS)
        is_large = any(math.hypot(*pair.noise.values()) > usual * pair.size for pair in pairs)
        if is_large:
            self._require_a_repeat(up_to=pairs[-1])

    def _note_noise(self, pairs: Iterable[StepPair], moved: Recording) -> None:
        self._share_noise(moved)
        for pair, step in _beside(pairs, moved):
            gaps = pair.gaps_in(step)
            pair.noise = {name: math.sqrt(gap.squared) for name, gap in gaps.items()}
            pair.noise_drifts = {name: gap.drift() for name, gap in gaps.items()}

    def _pool_noise(self) -> None:
        self._noise_shares, self._wrong = {}, {}
        for pair in self.pairs:
            if pair.has_a_size and pair.would_show_a_missing_gradient:
                for name in pair.names:
                    share = (
                        max(pair.noise.get(name, 0.0), self._least_noise(pair, name)) / pair.size
                    )
                    self._noise_shares[name] = max(self._noise_shares.get(name, 0.0), share)

    def _least_noise(self, pair: StepPair, name: str) -> float:
        """A gradient whose terms cancel has the rounding of its neighbours."""
        size = math.sqrt(pair.gaps[name].truth)
        return max(self.eps * max(size, pair.size / 100), LEAST_NOISE * max(size, pair.size / 10))

    def _require_a_repeat(self, up_to: StepPair, is_fresh: bool = False) -> None:
        how = Rerun(purpose="to see whether it repeats", steps=up_to.ours.number, is_fresh=is_fresh)
        with self._baseline.rerun(how) as again:
            if not self._is_repeated(self.pairs, again):
                raise CannotJudge(_NOT_REPEATED)

    def _is_repeated(self, pairs: Iterable[StepPair], again: Recording) -> bool:
        for pair, step in _beside(pairs, again):
            error = math.sqrt(sum(gap.squared for gap in pair.gaps_in(step).values()))
            if error > self._repeat_tolerance * pair.size:
                return False
        return True

    def _draws_the_same(self, rerun: Recording, steps: int) -> bool:
        expected = self._baseline.run.steps[:steps]
        return list(map(random_draws, rerun.steps)) == list(map(random_draws, expected))

    def _search_corners(self) -> None:
        search = CORNERS_IN_16_BITS if self._is_16_bits else CORNERS_IN_32_BITS
        steps = self.pairs[-1].ours.number
        for roundings in search.moves:
            if not self._may_be_at_a_corner():
                return
            how = Rerun(purpose="for a closer look", steps=steps, jitter=roundings * self.eps)
            with self._baseline.rerun(how) as moved:
                if not self._draws_the_same(moved, steps):
                    continue
                for pair, step in _beside(self.pairs, moved):
                    for name, gap in pair.gaps_in(step).items():
                        allowed = search.margin * math.sqrt(gap.squared)
                        pair.corners[name] = max(pair.corners.get(name, 0.0), allowed)
            self._wrong = {}

    def _may_be_at_a_corner(self) -> bool:
        """Whether that could be all that is wrong in some step."""
        pairs = [pair for pair in self.pairs if pair.match.is_same]
        wrong = [pair for pair in pairs if self.wrong(pair)]
        is_sporadic = len(wrong) <= max(1, len(pairs) // 2)
        if self._is_16_bits and not is_sporadic:  # its noise holds most corners
            return False
        # Corners that were crossed in nearly every step would have shown in the noise too.
        is_smooth = max(self._noise_shares.values(), default=0.0) < SMOOTH_ROUNDINGS * self.eps
        if is_smooth and len(wrong) >= max(4, len(pairs) - 1):
            return False
        # Samples that are alike cross one together. That still leaves the later layers right.
        if is_sporadic and any(len(self.wrong(pair)) < len(pair.names) for pair in wrong):
            return True
        return any(pair.error < LARGEST_CORNER * pair.size for pair in wrong)

    def figures(self, pair: StepPair) -> list[Figure]:
        return [
            Figure(
                quantity="gradient",
                tensor=name,
                error=math.sqrt(gap.squared),
                allowance=pair.corners.get(name, 0.0) + self._clip_rounding * math.sqrt(gap.truth),
                noise=self._noise_shares.get(name, 0.0) * pair.size,
                size=pair.size,
                fit=gap.fit(),
                bias=Bias(
                    drift=gap.drift(),
                    rounding=pair.noise_drifts.get(name),
                    allowed=CONSTANTS_ROUNDING * self.eps + self._clip_rounding,
                    eps=self.eps,
                ),
            )
            for name, gap in pair.gaps.items()
        ]

    def wrong(self, pair: StepPair) -> dict[str, float]:
        """The bounds of the tensors that exceed them, the worst first."""
        if pair not in self._wrong:
            failing = [figure for figure in self.figures(pair) if not figure.passes]
            failing.sort(key=lambda figure: figure.bound / (figure.error or math.inf))
            self._wrong[pair] = {figure.tensor: figure.bound for figure in failing}
        return self._wrong[pair]

    def norm_figure(self, pair: StepPair) -> Figure | None:
        """Of the norm before clipping, if clipping has hidden it."""
        our_factors, their_factors = pair.ours.clip_factors, pair.theirs.clip_factors
        if not (our_factors and their_factors and pair.size):
            return None
        if min(*our_factors.values(), *their_factors.values()) >= 1:
            return None
        clipped = math.hypot(*(gap.distance(of_value=1, of_truth=0) for gap in pair.gaps.values()))
        ours = clipped / statistics.mean(our_factors.values())
        theirs = pair.size / statistics.mean(their_factors.values())
        corners = math.hypot(*pair.corners.values()) / pair.size
        noise_share = math.hypot(*(self._noise_shares.get(name, 0.0) for name in pair.names))
        return Figure(
            quantity="gradient norm",
            tensor="",
            error=abs(ours - theirs),
            allowance=(corners + self._clip_rounding) * theirs,
            # A norm in fp32 is a long sum, and rounds by more than its terms do.
            noise=max(noise_share, 1e-4) * theirs,
            size=theirs,
            fit=Fit.of_numbers(ours, theirs),
        )


def _beside(pairs: Iterable[StepPair], rerun: Recording) -> Iterator[tuple[StepPair, Step]]:
    steps = {step.number: step for step in rerun.taken}
    return ((pair, steps[pair.ours.number]) for pair in pairs if pair.ours.number in steps)


def random_draws(step: Step) -> set[tuple[int, str]]:
    """Of each pass that drew random numbers: how many samples it had, and the state after it.

    A GPU's generator moves on by the same amount whatever it draws, so equal states show equal
    noise only after batches of equal size.
    """
    return {
        (len(forward.samples.digests) if forward.samples else 0, forward.random_state)
        for began in step.began.values()
        for forward in began.passes
        if forward.random_state
    }
