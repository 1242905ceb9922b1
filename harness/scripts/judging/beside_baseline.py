"""Runs the baseline from the command's weights, and says which differences are the command's."""

import math
import shutil

from harness.causes import as_cause
from harness.judge.tensors import Gap, all_finite, distance, holds
from harness.judge.trace import Figure
from harness.judge.verdict import CannotJudge, shortlist
from harness.scripts.judging import samples
from harness.scripts.judging.baseline_runs import BaselineRuns
from harness.scripts.judging.gradient_causes import cause_of, multiple_cause
from harness.scripts.judging.gradients import Gradients, StepGradients
from harness.scripts.judging.hyperparameters import judge_hyperparameters
from harness.scripts.judging.order import Handover
from harness.scripts.judging.replicas import replicas_agree
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step

# Of a gradient that is computed twice from the same weights, in roundings. A GPU's atomic sums
# do not repeat.
REPEAT_ROUNDINGS = {"gpu": 2, "cpu": 1 / 8}
LEAST_REPEAT_TOLERANCE = 1e-5


class BesideBaseline:
    def __init__(self, run: Recording, runs: BaselineRuns, sheet: Sheet, on_gpus: bool) -> None:
        self._run, self._runs, self._sheet = run, runs, sheet
        self._repeat_roundings = REPEAT_ROUNDINGS["gpu" if on_gpus else "cpu"]
        self._handover: Handover | None = None
        self.baseline = runs.first()
        _require_one_model(run, self.baseline)
        is_apart = not samples.match_of(run.steps[0], self.baseline.steps[0]).is_same
        if is_apart and (handover := Handover(run, self.baseline)).helps:
            self._handover = handover
            shutil.rmtree(self.baseline.blobs.folder)
            self.baseline = runs.in_order(handover.draws)

    def judge(self, steps_asked_for: int) -> None:
        run, baseline, sheet = self._run, self.baseline, self._sheet
        if run.abandoned and any(step.resumes for step in baseline.steps):
            raise CannotJudge(
                "the command takes steps again after its resume: give a baseline that runs through"
            )
        if self._handover:
            self._handover.judge(sheet)
        self._judge_length(steps_asked_for)
        judge_hyperparameters(run, baseline, sheet)
        if not replicas_agree(baseline):
            sheet.doubt("the baseline's own ranks step with different gradients")
            return
        gradients = Gradients(run, baseline)
        if gradients.steps and not self._measure_noise(gradients):
            sheet.doubt(
                "the baseline does not compute the same gradient twice from the same weights, "
                "so a fault cannot be told from its noise. Look for a generator without a "
                "seed, such as numpy.random.default_rng(), or for data whose order varies"
            )
            return
        alike = [own for own in gradients.steps if samples.match_of(own.step, own.other).is_same]
        for roundings in gradients.corner_moves:
            if gradients.may_be_at_a_corner(alike) and not sheet.has_fault_in("replicas"):
                with self._runs.jittered(" for a closer look", roundings * gradients.eps) as moved:
                    if self._draws_the_same(moved):
                        gradients.measure_corners(moved)
        self._judge_gradients(gradients)

    def _measure_noise(self, gradients: Gradients) -> bool:
        """False if the baseline draws new noise in each run, which must not count as rounding.

        The first step is given the same weights again, and must give the same gradient. Where the
        noise is large, so must all steps, since a script may begin to add noise after a warm-up.
        """
        second = gradients.steps[0].step.number + 1
        has_later_steps = any(own.size > 0 for own in gradients.steps[1:])
        tolerance = max(self._repeat_roundings * gradients.eps, LEAST_REPEAT_TOLERANCE)
        with self._runs.jittered(" for its noise", gradients.eps, second) as moved:
            if not (self._draws_the_same(moved) and gradients.repeats_in(moved, tolerance, 1)):
                return False
            if has_later_steps:
                gradients.measure_noise(moved, second)
        if not has_later_steps:
            with self._runs.jittered(" for its noise", gradients.eps) as moved:
                gradients.measure_noise(moved, 1)
        elif gradients.is_noisier_than_rounding:
            with self._runs.jittered(" to see whether it repeats", 0.0) as again:
                return gradients.repeats_in(again, tolerance)
        return True

    def _draws_the_same(self, moved: Recording) -> bool:
        steps = self.baseline.steps
        return len(moved.steps) == len(steps) and all(
            _draws(step) == _draws(again) for step, again in zip(steps, moved.steps, strict=True)
        )

    def _judge_length(self, steps_asked_for: int) -> None:
        run, ours, theirs = self._run, len(self._run.steps), len(self.baseline.steps)
        if self.baseline.doubt:
            self._sheet.doubt(self.baseline.doubt)
        elif ours > theirs >= steps_asked_for:  # the command ran on only to reach a launch
            if any(step.resumes for step in run.steps[theirs:]):
                self._sheet.doubt(f"the baseline ends after {theirs} steps, before the resume")
            else:
                self._sheet.leave_out(
                    f"the gradient after step {theirs}", "where the baseline ends"
                )
        elif ours > theirs:
            cause = f"it goes on where the baseline ends, after {theirs} steps"
            self._sheet.add(run.steps[theirs], holds("samples", "", False, cause))
        elif ours < theirs and not run.doubt:
            cause = f"it ends after {ours} steps, and the baseline goes on: batches are dropped"
            self._sheet.add(run.steps[-1], holds("samples", "", False, cause))

    def _judge_gradients(self, gradients: Gradients) -> None:
        sheet, compared = self._sheet, {own.step for own in gradients.steps}
        for step in self._run.steps[: len(self.baseline.steps)]:
            if step not in compared:
                sheet.leave_out("the gradient", "as a loss scaler skipped it", step)
        were_same = has_agreed = is_judged = False
        for own in gradients.steps:
            match, wrong = samples.match_of(own.step, own.other), gradients.wrong(own)
            if why := self._why_left_out(own, match, bool(wrong)):
                sheet.leave_out("the gradient", why, own.step)
            elif wrong and match.is_seen and not match.is_same and (were_same or not has_agreed):
                self._other_samples(own, match, were_same)
                is_judged = True
            elif wrong and (doubt := _by_design(own, match.is_seen or has_agreed)):
                sheet.doubt(doubt)
            else:
                self._add(gradients, own, wrong)
                has_agreed, is_judged = has_agreed or not wrong, is_judged or own.size > 0
            were_same |= match.is_same
        if not is_judged and not sheet.has_doubts:
            sheet.doubt("no step had a gradient that could be compared")

    def _why_left_out(self, own: StepGradients, match: samples.Match, is_wrong: bool) -> str:
        if not math.isfinite(own.size):
            weights = (own.step.before.whole(name) for name in own.step.before.of)
            if all_finite(weights):
                return "as the baseline's is not finite at the command's weights"
            return "as the command's weights hold an inf or a NaN: were all initialised?"
        if not own.is_sharp:
            return "as rounding moves it so far that a missing one would pass"
        if is_wrong and own.other.changed.of:
            return "as the baseline could not be given the command's weights"
        if is_wrong and not match.is_same and self._evens_out(own.step, match):
            return "as the sampler evens out the ranks' last batches"
        return ""

    def _evens_out(self, step: Step, match: samples.Match) -> bool:
        if self._handover and not self._handover.covers(step):  # so only the counts can tell
            match = match._replace(shared=min(match.ours, match.theirs))
        return samples.evens_out_ranks(step, match)

    def _other_samples(self, own: StepGradients, match: samples.Match, were_same: bool) -> None:
        is_handed = self._handover is not None and self._handover.covers(own.step)
        if is_handed or not were_same:
            if not self._sheet.has_doubts:
                self._sheet.doubt(samples.set_up_advice(match, own.step, own.other))
            return
        cause = samples.samples_cause(own.step, match, self._run, self.baseline)
        if self._handover:
            cause = f"it reads {match.ours} samples, and the baseline {match.theirs}"
        self._sheet.add(own.step, holds("samples", "", False, cause), own.step.replicas)

    def _add(self, gradients: Gradients, own: StepGradients, wrong: dict[str, float]) -> None:
        cause = cause_of(own, wrong, self._run, self.baseline, gradients) if wrong else ""
        for figure in gradients.figures(own):
            ranks = (
                _wrong_ranks(own, figure, wrong[figure.tensor]) if figure.tensor in wrong else []
            )
            self._sheet.add(own.step, figure._replace(cause=as_cause(cause)), ranks)
        self._sheet.require("gradient", own.names)
        if not wrong and (norm := gradients.norm_figure(own)) and norm.fit:
            cause = f"before clipping, the gradient is {multiple_cause(norm.fit.factor, own)}"
            self._sheet.add(own.step, norm._replace(cause=as_cause(cause)))


def _wrong_ranks(own: StepGradients, figure: Figure, bound: float) -> list[int]:
    ours, theirs = own.pair(figure.tensor)
    regions = own.step.gradients.of.get(figure.tensor, {})
    share = bound / math.sqrt(len(regions) or 1)
    wrong = (at for at in regions if not distance(at.of(ours), at.of(theirs)) <= share)
    return [each.rank for region in wrong for each in regions[region]] or list(own.step.ranks)


def _by_design(own: StepGradients, samples_are_known: bool) -> str:
    """Why the gradients must differ, though the command may be right."""
    if not samples_are_known:
        return "the gradients differ, but the samples were not seen, and may differ too"
    # Neither other statistics nor other noise would give an exact multiple.
    if Gap.total(own.gaps.values()).fit().rest < own.error / 100:
        return ""
    advice = samples.advice_to_split_alike(own.step, own.other)
    has_batch_norm = any(each.batch_norm for _, each in own.step.all_passes())
    if has_batch_norm and not samples.are_grouped_alike(own.step, own.other):
        advice = advice or "use the same kind of batch norm, on the same micro-batches, in both"
        return f"batch norm takes its statistics from other batches than in the baseline: {advice}"
    # A GPU's generator moves on by the same amount whatever it draws, so equal states show equal
    # noise only after batches of equal size.
    if not _draws(own.step) <= _draws(own.other):
        advice = advice or "have each rank draw from the same seed as in the baseline"
        return f"the model draws random numbers, and other ones than in the baseline: {advice}"
    return ""


def _draws(step: Step) -> set[tuple[int, str]]:
    """Of each pass that drew random numbers: how many samples it had, and the state after it."""
    return {
        (len(each.samples.keys) if each.samples else 0, each.random_state)
        for opening in step.openings.values()
        for each in opening.passes
        if each.random_state
    }


def _require_one_model(run: Recording, baseline: Recording) -> None:
    for first, second in ((run, baseline), (baseline, run)):
        known = {name for step in second.steps for name in step.opening.first_names}
        steps = first.steps[: len(second.steps)]
        if lacking := tuple(dict.fromkeys(n for s in steps for n in s.before.of if n not in known)):
            raise CannotJudge(
                f"{first.who} trains parameters that {second.who} lacks: {shortlist(lacking)}"
            )
