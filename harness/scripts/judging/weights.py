"""A step must start from the last step's weights, or from what the baseline makes of them.

A script may change its weights between steps: a clamp, a projection, Lookahead's averaging. That
is judged as an update is. The baseline is given the weights that the command's optimizer left, and
what it has made of them by its next step is compared with what the command has.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from harness.causes import as_cause
from harness.judge.tensors import distance, exact, fit, identical, norm, norm_rounding
from harness.judge.trace import NOISE_MARGIN, Figure
from harness.scripts.judging.baseline_runs import BaselineRuns
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step

FP32_EPS = torch.finfo(torch.float32).eps
# An orthogonalisation or the like rounds by more than one operation does. This is a share of
# what it changes.
CHANGE_ROUNDING = 0.01


class _Replays(NamedTuple):
    """Runs of the baseline from the weights that the command's optimizer left."""

    first: Recording
    with_other_numbers: Callable[[], Recording]


def judge_weights(
    run: Recording, baseline: Recording | None, runs: BaselineRuns | None, sheet: Sheet
) -> None:
    changed = {
        (step.number, name)
        for last, step, name in run.successive()
        if not step.before.is_as_in(last.after, name)
    }
    # A constraint that shows only at a resume is more likely a checkpoint that was loaded in part.
    constrained = {name for number, name in changed if not run.steps[number - 1].resumes}
    with contextlib.ExitStack() as stack:
        replay = None
        if baseline and runs and (changed or _changes_weights(baseline)):
            replay = stack.enter_context(runs.between_steps())

        @functools.cache
        def replay_with_other_numbers() -> Recording:
            assert runs is not None
            return stack.enter_context(runs.between_steps(other_random_numbers=True))

        for last, step, name in run.successive():
            if replay and _runs_through(replay, last, step):
                is_changed = (step.number, name) in changed
                if is_changed or name in replay.steps[step.number - 1].changed:
                    replays = _Replays(replay, replay_with_other_numbers)
                    _judge_beside(run, last, step, name, replays, name in constrained, sheet)
                    continue
            elif (step.number, name) in changed:
                _judge_alone(run, last, step, name, name in constrained, sheet)
                continue
            sheet.add(step, Figure("weights", name, 0.0))
    _judge_frozen_weights(run, sheet)


def _changes_weights(baseline: Recording) -> bool:
    return any(step.opening.altered or step.changed.of for step in baseline.steps)


def _runs_through(replay: Recording, last: Step, step: Step) -> bool:
    """A baseline that resumes there is given the command's weights, and so shows nothing."""
    between = replay.steps[last.number : step.number]
    return len(replay.steps) >= step.number and not any(each.resumes for each in between)


def _made_of(old: Tensor, replay: Recording, step: Step, name: str) -> Tensor:
    changed = replay.steps[step.number - 1].changed
    return changed.laid_over(old, name) if name in changed else old


def _judge_beside(
    run: Recording,
    last: Step,
    step: Step,
    name: str,
    replays: _Replays,
    is_ever_changed: bool,
    sheet: Sheet,
) -> None:
    old, new = last.after.whole(name), step.before.whole(name)
    wanted = _made_of(old, replays.first, step, name)
    if identical(wanted, old):
        if _is_rounding(new, old):
            sheet.add(step, Figure("weights", name, 0.0))
        else:
            _add_changed(step, name, new, old, run, sheet)
        return
    size, eps = norm(wanted), max(torch.finfo(each.dtype).eps for each in (new, wanted))
    share = 2 * eps + NOISE_MARGIN * (2 * FP32_EPS + norm_rounding(old, norm(old)))
    allowance = share * size + CHANGE_ROUNDING * distance(wanted, old)
    # In 16 bits a whole projection may be within that, and shows by never happening.
    is_routine = sum(name in each.changed for each in replays.first.steps) > 1
    if eps > FP32_EPS and is_routine and not is_ever_changed and identical(new, old):
        allowance = 0.0
    error, fitted = distance(new, wanted), fit(new, wanted)
    if error <= allowance:
        if not identical(new, old):
            sheet.note("the script changes weights between steps, as the baseline does")
        sheet.add(step, Figure("weights", name, error, allowance))
        return
    if identical(new, old):
        cause = (
            "the baseline changes them between steps, as a projection does; the command does not"
        )
    else:
        again = replays.with_other_numbers()
        if len(again.steps) < step.number or not (
            distance(_made_of(old, again, step, name), wanted) <= allowance
        ):
            sheet.doubt(
                "both change their weights between steps, and the baseline's change depends on its "
                "random numbers: have both draw the same"
            )
            return
        cause = "between steps the command changes them otherwise than the baseline"
        if step.resumes:
            cause = _how_changed(step, name, new, old, run)
        elif len(step.before.of[name]) > 1 and _scales_each_shard(step, name, new, old):
            cause += ": each shard is scaled by a factor of its own, as by its own norm"
    figure = Figure("weights", name, error, allowance, cause=as_cause(cause), fit=fitted)
    sheet.add(step, figure, step.before.ranks(name))


def _scales_each_shard(step: Step, name: str, new: Tensor, old: Tensor) -> bool:
    fits = [fit(region.of(new), region.of(old)) for region in step.before.of[name]]
    eps = torch.finfo(new.dtype).eps
    are_multiples = all(each.rest <= max(eps, 1e-5) * each.factor * each.truth for each in fits)
    factors = [each.factor for each in fits]
    return are_multiples and max(factors) - min(factors) > 8 * eps


def _judge_alone(
    run: Recording, last: Step, step: Step, name: str, is_ever_changed: bool, sheet: Sheet
) -> None:
    old, new = last.after.whole(name), step.before.whole(name)
    if _is_rounding(new, old):
        sheet.add(step, Figure("weights", name, 0.0))
    elif is_ever_changed and _is_constrained(new, old, step.resumes):
        why = "as only a baseline that runs through shows whether it is right"
        sheet.leave_out("the clamp or projection between steps", why)
    else:
        _add_changed(step, name, new, old, run, sheet)


def _is_rounding(new: Tensor, old: Tensor) -> bool:
    """As when a schedule-free optimizer moves them away to evaluate, and back.

    In 16 bits a whole step may be as small, so no change passes there.
    """
    return min(new.element_size(), old.element_size()) >= 4 and (
        distance(new, old) <= NOISE_MARGIN * FP32_EPS * norm(old)
    )


def _is_constrained(new: Tensor, old: Tensor, resumes: bool) -> bool:
    """Clamped, pruned in part, or scaled to one norm or below it, as a whole or by rows."""
    if new.shape != old.shape or not new.any():
        return False
    new, old = new.double(), old.double()
    is_changed = new != old
    # After a resume, weights that were not loaded at all may be constants too.
    if len(new[is_changed].unique()) <= 2 and not (resumes and is_changed.all()):
        return True
    by_rows = (
        [new.reshape(1, -1), old.reshape(1, -1)],
        *(
            [each.movedim(dimension, 0).reshape(each.shape[dimension], -1) for each in (new, old)]
            for dimension in range(new.ndim if new.ndim > 1 else 0)
        ),
    )
    return any(_is_scaled_to_one_norm(*rows) for rows in by_rows)


def _is_scaled_to_one_norm(new: Tensor, old: Tensor) -> bool:
    rows = (new != old).any(1)
    new, old = new[rows], old[rows]
    norms = new.norm(dim=1, keepdim=True)
    rest = distance(new, old * norms / old.norm(dim=1, keepdim=True))
    radius = float(f"{norms.mean():.2g}")
    is_one_norm = bool(((norms / radius - 1).abs() < 0.01).all())
    return is_one_norm and rest < distance(new, old) / 4


def _how_changed(step: Step, name: str, new: Tensor, old: Tensor, run: Recording) -> str:
    when = "after the resume" if step.resumes else "at the start of the step"
    for earlier in run.steps[: step.number - 1]:
        if name in earlier.before and identical(new, earlier.before.whole(name)):
            cause = f"{when} they are those from before step {earlier.number}"
            return cause + (": nothing was loaded" if earlier.number == 1 and step.resumes else "")
    for dtype, word in ((torch.half, "fp16"), (torch.bfloat16, "bf16")):
        if identical(new, old.to(dtype)):
            return f"{when} they are rounded to {word}: the fp32 master weights were lost"
    return f"{when} they are not those that the last step left"


def _add_changed(
    step: Step, name: str, new: Tensor, old: Tensor, run: Recording, sheet: Sheet
) -> None:
    cause = _how_changed(step, name, new, old, run)
    (figure,) = exact("weights", {name: new}, {name: old}, cause)
    sheet.add(step, figure, step.before.ranks(name) or step.working[-1].ranks(name))


def _judge_frozen_weights(run: Recording, sheet: Sheet) -> None:
    """Only across a resume, and not those that change anyway, as a moving average does."""
    trained = {name for step in run.steps for name in step.before.of}
    for last, step in zip(run.steps, run.steps[1:], strict=False):
        old, new, first = last.working[-1], step.working[-1], run.steps[0].working[-1]
        for name in set(step.opening.first_names.values()) - trained if step.resumes else ():
            is_constant = name in old and name in first and old.is_as_in(first, name)
            if is_constant and name in new and not new.is_as_in(old, name):
                _add_changed(step, name, new.whole(name), old.whole(name), run, sheet)
