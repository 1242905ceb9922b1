"""Runs the baseline from the command's weights, and says which differences are the command's."""

import math
import shutil
from collections.abc import Callable

from harness.judge.tensors import all_finite, distance, holds
from harness.judge.trace import Figure
from harness.judge.verdict import CannotJudge, shortlist
from harness.scripts.judging import samples
from harness.scripts.judging.gradient_causes import cause_of, multiple_cause
from harness.scripts.judging.gradients import Gradients, StepGradients
from harness.scripts.judging.hyperparameters import judge_hyperparameters
from harness.scripts.judging.order import Handover
from harness.scripts.judging.replicas import replicas_agree
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step
from harness.scripts.records import model_of

_USE_DDP = "use plain DDP with the same ranks and micro-batches as the baseline"

# Takes what the run is for, the jitter, and the draws to hand over.
RunBaseline = Callable[[str, float, dict[int, dict[int, list[int]]]], Recording]


class BesideBaseline:
    def __init__(self, run: Recording, run_baseline: RunBaseline, sheet: Sheet) -> None:
        self._run, self._run_baseline, self._sheet = run, run_baseline, sheet
        self._handover: Handover | None = None
        self.baseline = self._again("")
        _require_one_model(run, self.baseline)
        is_apart = not samples.match_of(run.steps[0], self.baseline.steps[0]).is_same
        if is_apart and (handover := Handover(run, self.baseline)).helps:
            self._handover = handover
            shutil.rmtree(self.baseline.blobs.folder)
            self.baseline = self._again(" in the command's order")

    def _again(self, purpose: str, jitter: float = 0.0) -> Recording:
        return self._run_baseline(purpose, jitter, self._handover.draws if self._handover else {})

    def judge(self) -> None:
        run, baseline, sheet = self._run, self.baseline, self._sheet
        if run.abandoned and any(step.resumes for step in baseline.steps):
            raise CannotJudge(
                "the command takes steps again after its resume: give a baseline that runs through"
            )
        if self._handover:
            self._handover.judge(sheet)
        self._judge_length()
        judge_hyperparameters(run, baseline, sheet)
        if not replicas_agree(baseline):
            sheet.doubt("the baseline's own ranks step with different gradients")
            return
        gradients = Gradients(run, baseline)
        if not self._measure(gradients.measure_noise, " for its noise", gradients.eps):
            return
        alike = [own for own in gradients.steps if samples.match_of(own.step, own.other).is_same]
        for roundings in gradients.corner_moves:
            if gradients.may_be_at_a_corner(alike) and not sheet.has_fault_in("replicas"):
                jitter = roundings * gradients.eps
                self._measure(gradients.measure_corners, " for a closer look", jitter)
        self._judge_gradients(gradients)

    def _measure(self, measure: Callable[[Recording], None], purpose: str, jitter: float) -> bool:
        moved = self._again(purpose, jitter)
        first, again = self.baseline.steps[0], moved.steps[0]
        is_seen = samples.match_of(first, again).is_seen
        repeats = len(moved.steps) == len(self.baseline.steps) and (
            not is_seen or _was_computed(first) or samples.match_of(first, again).is_same
        )
        if repeats:
            measure(moved)
        else:
            self._sheet.doubt(
                "the baseline does not train the same way twice: "
                "give it a seed, and nothing to resume from that it wrote itself"
            )
        shutil.rmtree(moved.blobs.folder)
        return repeats

    def _judge_length(self) -> None:
        run, ours, theirs = self._run, len(self._run.steps), len(self.baseline.steps)
        if self.baseline.doubt:
            self._sheet.doubt(self.baseline.doubt)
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
        if is_wrong and any(record.is_unforced for record in own.other.ranks.values()):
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
                self._sheet.doubt(samples.set_up_advice(match, own.step))
            return
        cause = samples.samples_cause(own.step, match, self._run, self.baseline)
        if self._handover:
            cause = f"it reads {match.ours} samples, and the baseline {match.theirs}"
        self._sheet.add(own.step, holds("samples", "", False, cause), own.step.replicas)

    def _add(self, gradients: Gradients, own: StepGradients, wrong: dict[str, float]) -> None:
        cause = cause_of(own, wrong, self._run, self.baseline, gradients.eps) if wrong else ""
        for figure in gradients.figures(own):
            ranks = (
                _wrong_ranks(own, figure, wrong[figure.tensor]) if figure.tensor in wrong else []
            )
            self._sheet.add(own.step, figure._replace(cause=cause), ranks)
        self._sheet.require("gradient", own.names)
        if not wrong and (norm := gradients.norm_figure(own)) and norm.fit:
            cause = f"before clipping, the gradient is {multiple_cause(norm.fit.factor, own)}"
            self._sheet.add(own.step, norm._replace(cause=cause))


def _was_computed(step: Step) -> bool:
    """Inputs that a frozen model has made move with its weights."""
    return any(model_of(name).startswith("frozen") for name in step.opening.first_names)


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
    ours = own.step.all_passes()
    if any(each.batch_norm for _, each in ours) and not samples.are_grouped_alike(
        own.step, own.other
    ):
        return (
            f"batch norm takes its statistics from other batches than in the baseline: {_USE_DDP}"
        )
    if not _last_random_states(own.step) <= _last_random_states(own.other):
        return f"the model draws random numbers, and other ones than in the baseline: {_USE_DDP}"
    return ""


def _last_random_states(step: Step) -> set[str]:
    states = (
        [p.random_state for p in own.passes if p.random_state] for own in step.openings.values()
    )
    return {own[-1] for own in states if own}


def _require_one_model(run: Recording, baseline: Recording) -> None:
    for first, second in ((run, baseline), (baseline, run)):
        known = {name for step in second.steps for name in step.opening.first_names}
        steps = first.steps[: len(second.steps)]
        if lacking := tuple(dict.fromkeys(n for s in steps for n in s.before.of if n not in known)):
            raise CannotJudge(
                f"{first.who} trains parameters that {second.who} lacks: {shortlist(lacking)}"
            )
