"""Guards against what a hand-over of the command's samples could get wrong, or hide.

A baseline that got the command's inputs and kept its own labels has another gradient, and the
command is not to blame. Its ranks report each tensor that they saw and could not replace. They do
not see a count of tokens that was taken earlier, or labels that go through code of its own. So
before a wrong gradient is blamed, the baseline is given one step's weights and samples in several
steps. If nothing of its own samples gets through, those steps all have the same gradient.

A baseline that is given the command's samples also repeats the faults in their order. So the
command's order is held to the one that the baseline had by itself.
"""

import collections
import dataclasses
import math

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import Baseline, Rerun
from harness.checkers.gradient_noise import LEAST_REPEAT_TOLERANCE, StepPair
from harness.events.recording import Recording
from harness.events.steps import Step
from harness.judge.tensors import Gap

LEAST_STEPS_REPEATED = 3
LEAST_ROWS_SHARED = 4
_ADVICE = "have both read the same samples, as with plain DDP on the same ranks as the baseline"


class Completeness:
    def __init__(self, run: Recording, baseline: Baseline) -> None:
        self._run, self._baseline = run, baseline
        self._given = baseline.run.handed_over
        self._doubt: str | None = None  # the first wrong step decides for all

    @property
    def has_the_noise(self) -> bool:
        return "noise" in self._given.kinds

    def doubt(self, pair: StepPair, factor: float | None = None) -> str:
        """For a step whose gradient is wrong. Empty if the hand-over is not the reason.

        `factor` is given if all that is wrong is a factor which clipping has hidden.
        """
        if self._doubt is None:
            self._doubt = self._find_doubt(pair, factor) if self._given.kinds else ""
        return self._doubt

    def _find_doubt(self, pair: StepPair, factor: float | None) -> str:
        fit = Gap.total(pair.gaps.values()).fit()
        if factor is None and fit.rest < pair.error / 100:
            factor = fit.factor
        # Other labels or noise would give no multiple, and another count of tokens no whole one.
        tolerance = max(pair.ours.eps / 2, 1e-4)
        if factor and not 2 / 3 < factor < 3 / 2 and _is_whole(factor, tolerance):
            return ""
        start = "the gradients differ, but the baseline"
        if self._given.missed:
            return f"{start} could not be given {self._given.missed}: {_ADVICE}"
        if self._given.is_guessed and not self._losses_agree():
            return (
                f"{start} has other losses too, and how to join the command's samples for it was "
                f"guessed: {_ADVICE}"
            )
        if self._given.kinds != {"noise"} and not self._is_independent(pair, factor):
            return (
                f"{start} may still use something of its own samples, such as a count of tokens, "
                f"beside those of the command: {_ADVICE}"
            )
        return ""

    def _losses_agree(self) -> bool:
        """Up to one whole factor, since each rank and micro-batch may add a mean of its own."""
        ratios = []
        for step, other in zip(self._run.steps, self._baseline.run.steps, strict=False):
            ours, theirs = (sum(map(sum, one.losses.values())) for one in (step, other))
            if step.match(other).is_same and not step.skipping_ranks:
                ratios.append(ours / theirs if theirs else math.nan)
        tolerance = max(self._run.eps / 32, LEAST_REPEAT_TOLERANCE)
        return bool(ratios) and all(
            _is_whole(ratio, tolerance) and math.isclose(ratio, ratios[0], rel_tol=2 * tolerance)
            for ratio in ratios
        )

    def _is_independent(self, pair: StepPair, factor: float | None) -> bool:
        """Whether the baseline's gradient is the same whatever samples it has read by itself."""
        own_steps = (self._baseline.unordered_run or self._baseline.run).steps
        own_steps = own_steps[: max(pair.ours.number, LEAST_STEPS_REPEATED)]
        if len(set(map(_checksum, own_steps))) == 1:  # so nothing could show
            return self._losses_agree()
        how = Rerun(
            purpose="to check what it was given",
            steps=len(own_steps),
            repeats_step=pair.ours.number,
        )
        if self._repeats(pair, factor, how):
            return True
        # Draws cannot make steps alike whose data the script picks by itself. They were enough all
        # the same if the command's inputs and targets give the same gradient.
        has_only_draws = not self._given.kinds & {"batch", "tensor"}
        with_tensors = dataclasses.replace(how, repeats_tensors=True)
        return has_only_draws and self._repeats(pair, factor, with_tensors)

    def _repeats(self, pair: StepPair, factor: float | None, how: Rerun) -> bool:
        # A GPU does not repeat itself exactly. So small a change could not explain the error.
        error_share = min(1, abs(factor - 1) if factor else pair.error / (pair.size or 1))
        tolerance = max(LEAST_REPEAT_TOLERANCE, error_share / 100)
        with self._baseline.rerun(how) as repeated:
            steps = [step for step in repeated.taken if pair.ours.match(step).is_same]
            for step in steps:
                error = math.sqrt(sum(gap.squared for gap in pair.gaps_in(step).values()))
                clip_factors = _clip_factor(step), _clip_factor(pair.theirs)
                if error > tolerance * pair.size or not math.isclose(
                    *clip_factors, rel_tol=tolerance
                ):
                    return False
        return len(steps) > 1


def _clip_factor(step: Step) -> float:
    return min(step.clip_factors.values(), default=1.0)


def _is_whole(factor: float, tolerance: float) -> bool:
    """Whether it or its inverse is a whole number."""
    if not 0 < factor < math.inf:
        return False
    factor = max(factor, 1 / factor)
    return math.isclose(factor, round(factor), rel_tol=tolerance)


def _checksum(step: Step) -> int:
    return sum(samples.checksum for samples in step.samples()) % 2**64


def _rows(step: Step) -> list[int]:
    return [row for samples in step.samples() for row in samples.row_checksums]


def read_the_same_sequences(run: Recording, baseline: Recording) -> bool:
    """Whether each of the baseline's rows begins as one of the command's does, in every step.

    If their inputs differ all the same, one of them cuts or pads wrongly, which a hand-over would
    hide. Rows that begin with a common prompt show nothing.
    """
    all_starts = []
    for step, other in zip(run.steps, baseline.steps, strict=False):
        ours = {start for samples in step.samples() for start in samples.row_starts}
        theirs = [start for samples in other.samples() for start in samples.row_starts]
        if not ours.issuperset(theirs):
            return False
        all_starts += theirs
    return len(set(all_starts)) > max(1, len(all_starts) / 2)


def fault_in_the_order(
    run: Recording, own_run: Recording, given_run: Recording
) -> tuple[Step, Cause | None] | None:
    """Where the command reads samples again, though the baseline by itself reads none twice.

    Samples that are drawn at random meet again now and then, so it takes two whole steps, or a
    quarter of all rows. The cause is None if the baseline has read too little to show that the data
    had not ended.
    """
    theirs = [row for step in own_run.steps for row in _rows(step)]
    if len(set(theirs)) < len(theirs):
        return None
    first_with: dict[int, Step] = {}  # by its checksum
    ranks_with: dict[int, set[int]] = collections.defaultdict(set)  # by a row's checksum
    count = 0  # of the rows so far, as the baseline counts them
    last_repeat = None
    for step, given in zip(run.steps, given_run.steps, strict=False):
        count += len(_rows(given))
        earlier = first_with.setdefault(_checksum(step), step)
        if earlier is not step and step.resumes:
            why = causes.data_position_lost()
            cause = causes.step_read_again(earlier.number, why, after_resume=True)
            return step, cause if count <= len(theirs) else None
        if count > len(theirs):
            continue
        if earlier is step:
            last_repeat = None
        elif last_repeat:
            return last_repeat
        else:
            why = causes.baseline_does_not_repeat()
            last_repeat = step, causes.step_read_again(earlier.number, why)
        # Otherwise its ranks share sequences, or its rows are no samples.
        if len(_rows(step)) == len(_rows(given)):
            for rank, forward in step.all_micro_batches():
                for row in forward.samples.row_checksums if forward.samples else ():
                    ranks_with[row].add(rank)
        shared = sum(len(ranks) - 1 for ranks in ranks_with.values())
        if shared >= max(count / 4, LEAST_ROWS_SHARED):
            return step, causes.samples_read_twice(shared, after_resume=False)
    return None
