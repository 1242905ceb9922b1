"""Steps an engine and measures each step alone, from the engine's own weights.

Every check trains through this, so every step of every check is held to the truth.
"""

import dataclasses
from typing import NamedTuple

import torch

from harness.checks.bench import NothingMoreToLearn
from harness.checks.expectation import Expectation, References
from harness.checks.training import StepReport, Training
from harness.judge import calibrated
from harness.judge.loss_scale import LossScaleRule
from harness.judge.saved import state_figures
from harness.judge.snapshot import Snapshot, dtype_figures, was_left_alone, was_skipped
from harness.judge.tensors import Tensors, all_finite, exact, holds, identical, rounded
from harness.judge.trace import Figure, Moment
from harness.judge.update import UpdateRule, examine_update
from harness.judge.verdict import shortlist
from harness.workload.objective import cast_floats
from harness.workload.optimizer import TORCH_OPTIMIZERS


class ExaminedStep(NamedTuple):
    loss_weight: float
    report: StepReport
    after: Snapshot


class Examiner:
    def __init__(self, run: Training, loaded: tuple[int, Snapshot] | None = None) -> None:
        """`loaded` is the step and the state of a run that took over another's checkpoint."""
        self.run = run
        self.case, self.trace = run.bench.case, run.bench.trace
        self.steps_taken = 0
        self._schedule_position = 0
        self._references = References(run)
        self.baseline = self._references.baseline
        self.last_baseline: calibrated.Pass | None = None
        self._previous_truth: Tensors = {}
        self._scale_rule = LossScaleRule(run.loss_scaling.growth_interval)
        self._scales_loss = run.recipe.skips_nonfinite and self.case.precision == "fp16"
        self._sides_of_clip: set[bool] = set()
        self._used: set[str] = set()
        self._felt: set[str] = set()  # whose true gradient was not zero throughout
        self._moved = False

        self.trace.required |= {("working weights", name) for name in run.layout.shapes}
        self.trace.required |= {("buffers", name) for name in run.initial_buffers}
        self.trace.required.add(("loss", ""))
        if loaded is None:
            moment = Moment(0, "start")
            self.state = run.snapshot(moment)
            self.trace.figures.append((moment, start_figures(run, self.state, self._scales_loss)))
        else:
            self.steps_taken, self.state = loaded
            self._schedule_position = self.state.schedule_position
            self._scales_loss = False  # when the scale is next due to grow is not known

    def step(self, situation: str = "training") -> ExaminedStep:
        before, number = self.state, self.steps_taken + 1
        expected = self._references.expect(number, before)
        if expected is None:
            self._doubt(Moment(number, situation), "the plain model's own gradient is not finite")
            raise NothingMoreToLearn
        report = self.run.step(number, expected.loss_weight)
        if self.run.engine.loss_scale() > before.loss_scale:
            situation = "scale grows"
        moment = Moment(number, situation)
        after = self.run.snapshot(moment)

        skipped = was_skipped(before, after)
        figures = self._forward_figures(report, before, after, expected.reference)
        if skipped:
            excused = expected.may_overflow and self.run.recipe.skips_nonfinite
            cause = "nothing changed, though the scaled gradients fit their dtype"
            figures.append(holds("skipped step", "", excused, cause))
        elif not all_finite(expected.reference.baseline.gradients.values()):
            self._doubt(moment, "DDP's gradient overflowed, so there is no noise to judge by")
        elif self.run.bench.env.rank == 0:  # checksums hold the other ranks to rank 0
            figures += self._backward_figures(report, before, after, expected)
            self._hold_the_baseline(moment, expected.reference)
        self._used |= expected.used
        self._felt |= {name for name, size in expected.reference.magnitudes.items() if size}
        self._moved = self._moved or not all(
            identical(after.masters[name], before.masters[name]) for name in expected.used
        )
        self._previous_truth = expected.reference.truth.gradients
        if self.run.bench.traits.heavy:  # it only names a cause
            self._previous_truth = cast_floats(self._previous_truth, torch.bfloat16)
        else:
            self.last_baseline = expected.reference.baseline
        self.trace.figures.append((moment, figures))
        self.advance(moment, after, skipped)
        return ExaminedStep(expected.loss_weight, report, after)

    def evaluate(self) -> bool:
        """An evaluation pass, if one can be made, which must change nothing."""
        if not self.run.evaluate(self.steps_taken + 1):
            return False
        moment = Moment(self.steps_taken, "evaluating")
        before, self.state = self.state, self.run.snapshot(moment)
        if self.run.recipe.broadcasts_buffers and self.run.bench.env.rank > 0:
            before = dataclasses.replace(before, buffers={})  # any pass brings it rank 0's
        cause = "an evaluation pass changed it"
        self.trace.figures.append((moment, state_figures("undisturbed", self.state, before, cause)))
        return True

    def advance(self, moment: Moment, after: Snapshot, overflowed: bool) -> None:
        """Closes a step. A check that took the step itself calls this."""
        if self.case.schedule and (self.run.recipe.schedules_skipped_steps or not overflowed):
            self._schedule_position += 1
        error = abs(after.schedule_position - self._schedule_position)
        figures = [Figure("scheduler", "", error, cause="it counts other steps than were taken")]
        if self._scales_loss:
            scales = self.state.loss_scale, after.loss_scale
            figures.append(self._scale_rule.figure(*scales, overflowed))
        self.trace.figures.append((moment, figures))
        self.state, self.steps_taken = after, moment.step
        if self.run.on_any_rank(not all_finite(after.masters.values())):
            self._doubt(moment, "the weights are no longer finite")
            raise NothingMoreToLearn

    def finish(self) -> None:
        """Says what the run must have shown to count as agreement."""
        self.trace.required |= {("gradient", name) for name in self._used}
        self.trace.required |= {("update", name) for name in self._used}
        if not self._moved:
            self._doubt(Moment(self.steps_taken, "end"), "the weights never moved")
        if self._used and not self._felt:
            self.trace.doubts.append("the model's gradient is zero, so any engine would agree")
        elif not self.run.bench.model.is_built_in and (idle := sorted(self._used - self._felt)):
            self.trace.notes.append(
                f"this shows little for {len(idle)} of {len(self._used)} tensors, whose gradient "
                f"is zero throughout: {shortlist(tuple(idle))}"
            )
        if self._sides_of_clip == {False}:
            self.trace.doubts.append("no gradient could be brought above the clipping threshold")
        elif self._sides_of_clip == {True}:
            self.trace.notes.append("every gradient was above the clipping threshold")

    def _hold_the_baseline(self, moment: Moment, reference: calibrated.Reference) -> None:
        figures = calibrated.baseline_figures(reference)
        self.trace.baseline.append((moment, figures))
        self.trace.premises.append((moment, [calibrated.sharpness_premise(figures, reference)]))

    def _doubt(self, moment: Moment, cause: str) -> None:
        self.trace.premises.append((moment, [holds("the run", "", False, cause)]))

    def _forward_figures(
        self, report: StepReport, before: Snapshot, after: Snapshot, reference: calibrated.Reference
    ) -> list[Figure]:
        recipe = self.run.recipe
        eps = torch.finfo(recipe.compute).eps
        buffer_eps = max(eps, torch.finfo(recipe.buffers).eps)
        figures = calibrated.buffer_figures(after.buffers, reference, buffer_eps)
        floating = {name: b for name, b in after.buffers.items() if b.is_floating_point()}
        for name, buffer in floating.items():
            figures += dtype_figures("buffer dtype", {name: buffer}, recipe.buffers_of(name))
        if self.run.engine.placement.holds_loss:
            count, wanted = len(report.losses), self.case.accumulate
            cause = f"{count} losses were computed for {wanted} micro-batches"
            figures.append(holds("micro-batches", "", count == wanted, cause))
            figures.append(calibrated.loss_figure(sum(report.losses) / wanted, reference, eps))
        return figures

    def _backward_figures(
        self, report: StepReport, before: Snapshot, after: Snapshot, expected: Expectation
    ) -> list[Figure]:
        layout, recipe, plan = self.run.layout, self.run.recipe, self.run.plan
        unused = [name for name in layout.trainable if name not in expected.used]
        if recipe.unused == "stepped":
            resting = []
        elif recipe.unused == "either":
            resting = [name for name in unused if was_left_alone(name, before, after)]
        else:
            resting = unused
        if stepped := tuple(name for name in unused if name not in resting):
            self.trace.notes.append(
                "unlike DDP, the engine steps a parameter that no rank used, with a zero gradient"
                + ("" if self.run.bench.traits.varies else f": {shortlist(stepped)}")
            )

        moving = [name for name in layout.trainable if name not in resting]
        settings = {name: plan.settings(name, self._schedule_position) for name in moving}
        rule = UpdateRule(
            TORCH_OPTIMIZERS[plan.kind], settings, recipe.masters, recipe.optimizer_state
        )
        used, updates = examine_update(moving, before, after, rule)
        frozen = {n: weight for n, weight in before.masters.items() if n not in layout.trainable}
        figures = [
            *calibrated.gradient_figures(
                used,
                expected.reference,
                self._previous_truth,
                decay=lambda name: rule.coupled_decay(name) * before.masters[name].double(),
            ),
            *updates,
            *exact("frozen parameter", after.masters, frozen, "a frozen parameter changed"),
            *(
                holds(
                    "unused parameter", name, was_left_alone(name, before, after), "it was stepped"
                )
                for name in resting
            ),
        ]
        if self.case.clip is not None:
            truth = expected.reference.truth.gradients
            self._sides_of_clip.add(calibrated.clip_factor(truth, self.case.clip) < 1)
        if self.case.clip is not None and report.gradient_norm is not None:
            figures.append(
                calibrated.reported_norm_figure(report.gradient_norm, expected.reference)
            )
        return figures


def start_figures(run: Training, start: Snapshot, scales_loss: bool) -> list[Figure]:
    """An engine may make its masters from the rounded weights, so both sides are rounded."""
    weights_of, buffers_of = run.recipe.weights_of, run.recipe.buffers_of
    figures = exact(
        "initial weights",
        rounded(start.masters, weights_of),
        rounded(run.initial_weights, weights_of),
        "the engine does not start from the model's weights",
    )
    run.initial_weights.clear()  # nothing else reads them, and they can be large
    # The references take the engine's buffers, so a wrong constant would mislead them too.
    held = {name: buffer for name, buffer in run.initial_buffers.items() if name in start.buffers}
    figures += exact(
        "initial buffers",
        rounded(start.buffers, buffers_of),
        rounded(held, buffers_of),
        "the engine does not start from the model's buffers",
    )
    if scales_loss:
        error = abs(start.loss_scale - run.loss_scaling.initial)
        figures.append(Figure("loss scale", "", error, cause="it does not start as configured"))
    return figures
