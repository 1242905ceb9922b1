"""A step must start from the last step's weights, or from what the baseline makes of them.

A script may change its weights between steps: a clamp, a projection, Lookahead's averaging. That
is judged as an update is. The baseline is given the weights that the command's optimizer left, and
what it has made of them by its next step is compared with what the command has.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import (
    Checker,
    Compared,
    Context,
    Doubt,
    Need,
    Note,
    NotJudged,
    Rerun,
    Result,
)
from harness.events.recording import Recording
from harness.events.steps import Step
from harness.judge.tensors import distance, exact, fit, identical, norm, norm_rounding
from harness.judge.trace import NOISE_MARGIN, Figure

FP32_EPS = torch.finfo(torch.float32).eps
# An orthogonalisation or the like rounds by more than one operation does. This is a share of
# what it changes.
CHANGE_ROUNDING = 0.01


class Weights(Checker):
    subject = "the weights between steps"
    events = (Step,)
    needs = (Need.RECORDING,)  # what a change at a resume means depends on the later steps

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._run = context.run
        self._reruns = contextlib.ExitStack()
        self._changed = {
            (step.number, name)
            for last, step, name in self._run.successive()
            if not step.before.equals(last.after, name)
        }
        # A constraint that shows only at a resume is more likely a checkpoint loaded in part.
        self._constrained = {
            name for number, name in self._changed if not self._run.steps[number - 1].resumes
        }

    def finish(self) -> Iterator[Result]:
        with self._reruns:
            replay = self._replay() if self._needs_a_replay() else None
            for last, step, name in self._run.successive():
                is_changed = (step.number, name) in self._changed
                has_replay = replay is not None and _runs_through(replay, last, step)
                if replay and has_replay and (is_changed or _changes(replay, step, name)):
                    yield from self._judge_beside(replay, last, step, name)
                elif is_changed:
                    yield self._judge_alone(last, step, name)
                else:
                    yield _unchanged(step, name)
        yield from self._judge_frozen_weights()

    def _needs_a_replay(self) -> bool:
        if not self.context.offers(Need.BASELINE):
            return False
        steps = self.context.baseline.run.steps
        return bool(self._changed) or any(step.altered or step.changed for step in steps)

    def _replay(self, other_random_numbers: bool = False) -> Recording:
        how = Rerun(
            purpose="for what it does between steps",
            shows_changes_between_steps=True,
            other_random_numbers=other_random_numbers,
            is_fresh=other_random_numbers,
        )
        return self._reruns.enter_context(self.context.baseline.rerun(how))

    @functools.cached_property
    def _replay_with_other_numbers(self) -> Recording:
        return self._replay(other_random_numbers=True)

    def _judge_beside(
        self, replay: Recording, last: Step, step: Step, name: str
    ) -> Iterator[Result]:
        old, new = last.after.whole(name), step.before.whole(name)
        expected = _made_of(old, replay, step, name)
        if identical(expected, old):
            is_rounding = _is_rounding(new, old)
            yield _unchanged(step, name) if is_rounding else self._failure(step, name, new, old)
            return
        eps = max(torch.finfo(new.dtype).eps, torch.finfo(expected.dtype).eps)
        share = 2 * eps + NOISE_MARGIN * (2 * FP32_EPS + norm_rounding(old, norm(old)))
        allowance = share * norm(expected) + CHANGE_ROUNDING * distance(expected, old)
        # In 16 bits a whole projection may be within that, and shows by never happening.
        is_routine = sum(name in other.changed for other in replay.steps) > 1
        if eps > FP32_EPS and is_routine and name not in self._constrained and identical(new, old):
            allowance = 0.0
        figure = Figure("weights", name, distance(new, expected), allowance)
        if figure.passes:
            if not identical(new, old):
                yield Note("the script changes weights between steps, as the baseline does")
            yield Compared(step.moment, figure)
            return
        if identical(new, old):
            cause = causes.missing_change_between_steps()
        elif self._depends_on_random_numbers(step, name, old, expected, allowance):
            yield Doubt(
                "both change their weights between steps, and the baseline's change depends on "
                "its random numbers: have both draw the same"
            )
            return
        elif step.resumes:
            cause = self._how_changed(step, name, new, old)
        else:
            cause = causes.other_change_between_steps(_scales_each_shard(step, name, new, old))
        figure = figure._replace(cause=cause, fit=fit(new, expected))
        yield Compared(step.moment, figure, step.before.ranks(name))

    def _depends_on_random_numbers(
        self, step: Step, name: str, old: Tensor, expected: Tensor, allowance: float
    ) -> bool:
        again = self._replay_with_other_numbers
        if len(again.steps) < step.number:
            return True
        return not distance(_made_of(old, again, step, name), expected) <= allowance

    def _judge_alone(self, last: Step, step: Step, name: str) -> Result:
        old, new = last.after.whole(name), step.before.whole(name)
        if _is_rounding(new, old):
            return _unchanged(step, name)
        if name in self._constrained and _is_a_constraint(new, old, step.resumes):
            why = "as only a baseline that runs through shows whether it is right"
            return NotJudged("the clamp or projection between steps", why)
        return self._failure(step, name, new, old)

    def _judge_frozen_weights(self) -> Iterator[Result]:
        """Only across a resume, and not those that change anyway, as a moving average does."""
        first = self._run.steps[0].working
        for last, step in itertools.pairwise(self._run.steps):
            if not step.resumes:
                continue
            for name in dict.fromkeys(step.first_names.values()):
                readings = (first, last.working, step.working)
                if name in self._run.trained or not all(name in read for read in readings):
                    continue
                is_constant = last.working.digests(name) == first.digests(name)
                if is_constant and not step.working.equals(first, name):
                    yield self._failure(step, name, step.working.whole(name), first.whole(name))

    def _failure(self, step: Step, name: str, new: Tensor, old: Tensor) -> Compared:
        cause = self._how_changed(step, name, new, old)
        (figure,) = exact("weights", {name: new}, {name: old}, cause)
        return Compared(step.moment, figure, step.before.ranks(name) or step.working.ranks(name))

    def _how_changed(self, step: Step, name: str, new: Tensor, old: Tensor) -> Cause:
        for earlier in self._run.steps[: step.number - 1]:
            if name in earlier.before and identical(new, earlier.before.whole(name)):
                return causes.earlier_weights(step=earlier.number, after_resume=step.resumes)
        for precision, dtype in (("fp16", torch.half), ("bf16", torch.bfloat16)):
            if identical(new, old.to(dtype)):
                return causes.master_weights_lost(precision, after_resume=step.resumes)
        return causes.weights_changed(after_resume=step.resumes)


def _unchanged(step: Step, name: str) -> Compared:
    return Compared(step.moment, Figure("weights", name, 0.0))


def _runs_through(replay: Recording, last: Step, step: Step) -> bool:
    """A baseline that resumes there is given the command's weights, and so shows nothing."""
    between = replay.steps[last.number : step.number]
    return len(replay.steps) >= step.number and not any(other.resumes for other in between)


def _changes(replay: Recording, step: Step, name: str) -> bool:
    return name in replay.steps[step.number - 1].changed


def _made_of(old: Tensor, replay: Recording, step: Step, name: str) -> Tensor:
    """What the baseline's script has made of the old weights by this step."""
    if not _changes(replay, step, name):
        return old
    return replay.steps[step.number - 1].changed.laid_over(old, name)


def _scales_each_shard(step: Step, name: str, new: Tensor, old: Tensor) -> bool:
    fits = [fit(region.of(new), region.of(old)) for region in step.before.replicas[name]]
    eps = torch.finfo(new.dtype).eps
    are_multiples = all(f.rest <= max(eps, 1e-5) * f.factor * f.truth for f in fits)
    factors = [f.factor for f in fits]
    return are_multiples and max(factors) - min(factors) > 8 * eps


def _is_rounding(new: Tensor, old: Tensor) -> bool:
    """As when a schedule-free optimizer moves the weights away to evaluate, and back.

    In 16 bits a whole step may be as small, so no change passes there.
    """
    if min(new.element_size(), old.element_size()) < 4:
        return False
    return distance(new, old) <= NOISE_MARGIN * FP32_EPS * norm(old)


def _is_a_constraint(new: Tensor, old: Tensor, resumes: bool) -> bool:
    """Whether they were clamped, pruned in part, or scaled to one norm, as a whole or by rows."""
    if new.shape != old.shape or not new.any():
        return False
    new, old = new.double(), old.double()
    is_changed = new != old
    # After a resume, weights that were not loaded at all may be constants too.
    if len(new[is_changed].unique()) <= 2 and not (resumes and is_changed.all()):
        return True
    if _is_scaled_to_one_norm(new.reshape(1, -1), old.reshape(1, -1)):
        return True
    return new.ndim > 1 and any(
        _is_scaled_to_one_norm(new.movedim(dim, 0).flatten(1), old.movedim(dim, 0).flatten(1))
        for dim in range(new.ndim)
    )


def _is_scaled_to_one_norm(new: Tensor, old: Tensor) -> bool:
    """Each row that has changed must be its old self, scaled to the same round number."""
    changed_rows = (new != old).any(1)
    new, old = new[changed_rows], old[changed_rows]
    norms = new.norm(dim=1, keepdim=True)
    unexplained = distance(new, old * norms / old.norm(dim=1, keepdim=True))
    radius = float(f"{norms.mean():.2g}")
    is_one_norm = bool(((norms / radius - 1).abs() < 0.01).all())
    return is_one_norm and unexplained < distance(new, old) / 4
