"""Steps an engine and measures each step alone, from the engine's own weights.

Every check trains through this, so every step of every check is held to the truth.
"""

import dataclasses
import math
from typing import Any, NamedTuple, NoReturn

import torch

from harness.causes import Cause
from harness.causes.gradients import other_number_of_losses
from harness.causes.premises import (
    baseline_overflowed,
    non_finite_truth,
    non_finite_weights,
    replay_missed_a_step,
    slices_moved_between_ranks,
    weights_never_moved,
)
from harness.causes.state import changed_by_evaluating
from harness.causes.updates import scheduler_miscounted, skipped_without_overflow
from harness.collectives.messages import from_all_ranks, on_any_rank
from harness.engines import compiling
from harness.judge import calibrated
from harness.judge.loss_scale import LossScaleRule
from harness.judge.snapshot import Snapshot, dtype_figures, was_left_alone
from harness.judge.tensors import all_finite, holds, identical
from harness.judge.trace import Figure, Moment
from harness.judge.verdict import Finding, shortlist
from harness.reference.baseline import BaselineResult
from harness.reference.context import NothingMoreToLearn
from harness.reference.expectation import Expectation, Expectations
from harness.training.backward import BackwardJudge, TakenStep
from harness.training.engine_run import EngineRun, StepReport
from harness.training.given_gradients import given_gradients
from harness.training.locating import Locator
from harness.training.start import start_figures


class JudgedStep(NamedTuple):
    loss_weight: float
    report: StepReport


class Loaded(NamedTuple):
    """Where a run that took over another's checkpoint starts."""

    step: int
    state: Snapshot
    replayed: Any  # the state of the replay of a model's own optimizer


class JudgedSteps:
    def __init__(self, run: EngineRun, loaded: Loaded | None = None) -> None:
        self.run = run
        self.case, self.trace = run.context.case, run.context.trace
        self.steps_taken = 0
        self._schedule_position = 0
        self._expectations = Expectations(run.setup)
        self.baseline = self._expectations.baseline
        self.last_baseline: BaselineResult | None = None
        self.backward = BackwardJudge(run, loaded and loaded.replayed)
        self._scale_rule = LossScaleRule(run.loss_scaling.growth_interval)
        self._scales_loss = run.recipe.skips_nonfinite and self.case.precision == "fp16"
        self._sides_of_clip: set[bool] = set()
        self._used: set[str] = set()
        self._felt: set[str] = set()  # whose true gradient was not zero throughout
        self._moved = False

        self.trace.required |= {
            ("working weights", name) for name, shape in run.layout.shapes.items() if shape.numel()
        }
        buffers = run.setup.initial_buffers.keys() - run.recipe.absent_buffers
        self.trace.required |= {("buffers", name) for name in buffers}
        self.trace.required.add(("loss", ""))
        if loaded is None:
            moment = Moment(0, "start")
            start = run.view(moment)
            self.trace.figures.append((moment, start_figures(run, start, self._scales_loss)))
            self.state = run.kept(start)
        else:
            self.steps_taken, self.state, _ = loaded
            self._schedule_position = self.state.schedule_position
            self._scales_loss = False  # when the scale is next due to grow is not known

    def step(self, situation: str = "training") -> JudgedStep:
        """`state` is then the one after it."""
        sought = self.run.context.sought
        if sought and sought.step == self.steps_taken + 1:
            self._locate(sought, situation)
        step, moment, after, skipped = self._take_and_judge(situation)
        self._advance(moment, after, skipped)
        return step

    def _locate(self, sought: Finding, situation: str) -> NoReturn:
        locator = Locator(self.run, self._expectations)
        with locator.watching():
            step, *_ = self._take_and_judge(situation)
        scale = step.loss_weight * self.state.loss_scale
        self.trace.first_module = locator.first_module(scale, sought.tensors)
        raise NothingMoreToLearn

    def _take_and_judge(self, situation: str) -> tuple[JudgedStep, Moment, Snapshot, bool]:
        run, before, number = self.run, self.state, self.steps_taken + 1
        expected = self._expectations.expect(number, before)
        if expected is None:
            self._doubt(Moment(number, situation), non_finite_truth())
            raise NothingMoreToLearn
        with given_gradients(
            run.engine.reader, before.holders.judged, run.layout.first_names, bool(run.state_keys)
        ) as given:
            report = run.step(number, expected.loss_weight)
        if run.engine.reader.loss_scale() > before.loss_scale:
            situation = "scale grows"
        moment = Moment(number, situation)
        after = run.view(moment)
        if after.holders.by_rank != before.holders.by_rank:
            self._doubt(moment, slices_moved_between_ranks())
            raise NothingMoreToLearn

        touched = touched_slices(before, after)
        anywhere = set().union(*from_all_ranks(touched))
        figures = self._forward_figures(report, after, expected.reference)
        if not anywhere:
            excused = expected.may_overflow and run.recipe.skips_nonfinite
            figures.append(holds("skipped step", "", excused, skipped_without_overflow()))
        elif not math.isfinite(expected.reference.baseline_norm):
            self._doubt(moment, baseline_overflowed())
        else:
            position = self._schedule_position
            figures += self.backward.figures(
                TakenStep(moment, expected, before, given, after, touched, anywhere, position)
            )
            figures += self._whole_gradient_figures(moment, report, expected.reference)
        self.trace.figures.append((moment, figures))
        given.values.clear()
        self._remember(expected, before, after)
        return JudgedStep(expected.loss_weight, report), moment, after, not anywhere

    def _remember(self, expected: Expectation, before: Snapshot, after: Snapshot) -> None:
        self._used |= expected.used & expected.reference.noise.keys()
        self._felt |= {name for name, noise in expected.reference.noise.items() if noise.magnitude}
        self._moved = self._moved or not all(
            identical(after.masters[name], before.masters[name])
            for name in expected.used & before.masters.keys()
        )
        self.backward.remember(expected.reference.gradients)
        self.last_baseline = expected.ddp

    def evaluate(self) -> bool:
        """An evaluation pass, if one can be made, which must change nothing."""
        if not self.run.evaluate(self.steps_taken + 1):
            return False
        moment, before = Moment(self.steps_taken, "evaluating"), self.state
        if self.run.recipe.broadcasts_buffers and self.run.context.env.rank > 0:
            before = dataclasses.replace(before, buffers={})  # any pass brings it rank 0's
        now = self.run.view(moment)
        by_part = self.run.state_figures(
            moment, now, before, "undisturbed", lambda _: changed_by_evaluating()
        )
        self.trace.figures += [(moment, figures) for figures in by_part.values()]
        del before
        self._keep(now)
        return True

    def _keep(self, view: Snapshot) -> None:
        self.state = view  # so that the old state is freed before the new one is copied
        self.state = self.run.kept(view)

    def advance(self, moment: Moment, after: Snapshot, overflowed: bool) -> None:
        """Closes a step that the check took itself, with a view of its end."""
        self._advance(moment, after, overflowed)
        if not overflowed and not self.run.state_keys:
            self._doubt(moment, replay_missed_a_step())
            raise NothingMoreToLearn

    def _advance(self, moment: Moment, after: Snapshot, overflowed: bool) -> None:
        if self.run.plan.scheduled and (self.run.recipe.schedules_skipped_steps or not overflowed):
            self._schedule_position += 1
        error = abs(after.schedule_position - self._schedule_position)
        figures = [Figure("scheduler", "", error, cause=scheduler_miscounted())]
        if self._scales_loss:
            scales = self.state.loss_scale, after.loss_scale
            figures.append(self._scale_rule.figure(*scales, overflowed))
        self.trace.figures.append((moment, figures))
        self.steps_taken = moment.step
        self._keep(after)
        if on_any_rank(not all_finite(after.masters.values())):
            self._doubt(moment, non_finite_weights())
            raise NothingMoreToLearn

    def finish(self) -> None:
        """Says what the run must have shown to count as agreement."""
        self.trace.required |= {("gradient", name) for name in self._used}
        self.trace.required |= {("update", name) for name in self._used}
        if not on_any_rank(self._moved):
            self._doubt(Moment(self.steps_taken, "end"), weights_never_moved())
        if self.case.compile != "off" and not on_any_rank(compiling.has_compiled()):
            self.trace.doubts.append("torch.compile compiled nothing")
        if self._used and not self._felt:
            self.trace.doubts.append("the model's gradient is zero, so any engine would agree")
        elif not self.run.context.model.is_built_in and (idle := sorted(self._used - self._felt)):
            self.trace.notes.append(
                f"this shows little for {len(idle)} of {len(self._used)} tensors, whose gradient "
                f"is zero throughout: {shortlist(tuple(idle))}"
            )
        if self._sides_of_clip == {False}:
            self.trace.doubts.append("no gradient could be brought above the clipping threshold")
        elif self._sides_of_clip == {True}:
            self.trace.notes.append("every gradient was above the clipping threshold")

    def _whole_gradient_figures(
        self, moment: Moment, report: StepReport, reference: calibrated.Reference
    ) -> list[Figure]:
        """Every rank has the same numbers for these, so rank 0 speaks for all."""
        if self.run.context.env.rank > 0:
            return []
        if not self.run.context.traits.heavy:  # or no DDP has touched its gradients
            self.trace.baseline.append((moment, calibrated.baseline_figures(reference)))
        self.trace.premises.append((moment, [calibrated.sharpness_premise(reference)]))
        if self.case.clip is None:
            return []
        self._sides_of_clip.add(calibrated.clip_factor(reference.true_norm, self.case.clip) < 1)
        if report.gradient_norm is None:
            return []
        return [calibrated.reported_norm_figure(report.gradient_norm, reference)]

    def _doubt(self, moment: Moment, cause: Cause) -> None:
        self.trace.premises.append((moment, [holds("the run", "", False, cause)]))

    def _forward_figures(
        self, report: StepReport, after: Snapshot, reference: calibrated.Reference
    ) -> list[Figure]:
        recipe = self.run.recipe
        eps = torch.finfo(recipe.coarsest).eps
        buffer_eps = max(eps, torch.finfo(recipe.buffers).eps)
        figures = calibrated.buffer_figures(after.buffers, reference, buffer_eps)
        floating = {name: b for name, b in after.buffers.items() if b.is_floating_point()}
        for name, buffer in floating.items():
            figures += dtype_figures("buffer dtype", {name: buffer}, recipe.buffers_of(name))
        if self.run.engine.placement.holds_loss:
            count, wanted = len(report.losses), self.case.accumulate
            cause = other_number_of_losses(count, micro_batches=wanted)
            figures.append(holds("micro-batches", "", count == wanted, cause))
            figures.append(calibrated.loss_figure(sum(report.losses) / wanted, reference, eps))
        return figures


def touched_slices(before: Snapshot, after: Snapshot) -> set[str]:
    """Of those that this rank judges, the ones whose weights or optimizer state changed."""
    return {name for name in before.holders.judged if not was_left_alone(name, before, after)}
