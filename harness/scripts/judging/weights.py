"""A step must start from the last step's weights, across a resume too."""

import torch
from torch import Tensor

from harness.judge.tensors import exact, identical
from harness.judge.trace import Figure
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step


def judge_weights(run: Recording, baseline: Recording | None, sheet: Sheet) -> None:
    for last, step, name in run.successive():
        if step.before.is_as_in(last.after, name):
            sheet.add(step, Figure("weights", name, 0.0))
        elif not step.starts_a_launch and _is_meant(last, step, name, baseline):
            sheet.note("the script changes weights between steps, as a clamp or a projection does")
        else:
            _add_changed(step, name, step.before.whole(name), last.after.whole(name), run, sheet)
    _judge_frozen_weights(run, sheet)


def _is_meant(last: Step, step: Step, name: str, baseline: Recording | None) -> bool:
    if baseline and len(baseline.steps) >= step.number:
        between = baseline.steps[last.number : step.number]
        if any(name in own.altered for each in between for own in each.openings.values()):
            return True
    return (
        not step.resumes
        and not baseline
        and _is_constrained(step.before.whole(name), last.after.whole(name))
    )


def _is_constrained(new: Tensor, old: Tensor) -> bool:
    """Clamped, pruned in part, or brought to one norm."""
    if new.shape != old.shape:
        return False
    changed = new[new != old].unique()
    if len(changed) <= 2 and bool(new.any()):
        return True
    norms = (new.float().norm(dim=dimension) for dimension in range(new.ndim))
    return any(torch.allclose(own, torch.ones_like(own), atol=0.01) for own in norms)


def _add_changed(
    step: Step, name: str, new: Tensor, old: Tensor, run: Recording, sheet: Sheet
) -> None:
    when = "after the resume" if step.resumes else "at the start of the step"
    cause = f"{when} they are not those that the last step left"
    for dtype, word in ((torch.bfloat16, "bf16"), (torch.half, "fp16")):
        if identical(new, old.to(dtype)):
            cause = f"{when} they are rounded to {word}: the fp32 master weights were lost"
    for earlier in reversed(run.steps[: step.number - 1]):
        if name in earlier.before and identical(new, earlier.before.whole(name)):
            cause = f"{when} they are those from before step {earlier.number}"
            cause += ": nothing was loaded" * (earlier.number == 1 and step.resumes)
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
