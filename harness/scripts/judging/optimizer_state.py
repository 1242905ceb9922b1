"""A step must start from the last step's optimizer state, across a resume too."""

import math
from collections.abc import Iterator

from harness.causes import as_cause
from harness.judge.slices import Region
from harness.judge.trace import Figure, Fit
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step
from harness.scripts.records import Kept, Part

# Of a norm that was summed in fp32 over other slices.
RESHARDED_TOLERANCE = 1e-4
_WORDS = {
    "momentum_buffer": "momentum",
    "exp_avg": "momentum (exp_avg)",
    "exp_avg_sq": "the second moment (exp_avg_sq)",
    "step": "the optimizer's step count",
}

_ByRank = dict[int, dict[str, Kept]]


def judge_optimizer_state(
    run: Recording, baseline: Recording | None, sheet: Sheet
) -> set[tuple[int, str]]:
    """Returns the steps and parameters whose state the script means to change."""
    there = baseline.successive() if baseline else ()
    meant = {(step.number, name) for last, step, name in there if any(_changes(last, step, name))}
    excused = set()
    for last, step, name in run.successive():
        figure, ranks = next(_changes(last, step, name), (Figure("optimizer state", name, 0.0), []))
        if ranks and (step.number, name) in meant and not step.starts_a_launch:
            excused.add((step.number, name))
            sheet.note("the script resets its optimizer's state, as the baseline does")
        else:
            sheet.add(step, figure, ranks)
    return excused


def _changes(last: Step, step: Step, name: str) -> Iterator[tuple[Figure, list[int]]]:
    """With their ranks. Momentum comes before the step count."""
    old = {rank: last.ranks[rank].state_after.get(name, {}) for rank in last.after.ranks(name)}
    new = {rank: step.ranks[rank].state_before.get(name, {}) for rank in step.before.ranks(name)}
    is_resharded = _regions(last, name) != _regions(step, name)
    keys = {key for own in old.values() for key in own}
    for key in sorted(keys, key=lambda key: (key == "step", key)):
        if is_resharded:
            was, now = _norm_of(key, old), _norm_of(key, new) or 0.0
            if was is not None and not math.isclose(was, now, rel_tol=RESHARDED_TOLERANCE):
                yield _state_figure(step, name, key, was, now), list(new)
        elif ranks := [rank for rank in new if _differs(new[rank].get(key), old[rank].get(key))]:
            norms = (own[ranks[0]].get(key, Kept(0)).norm for own in (old, new))
            yield _state_figure(step, name, key, *norms), ranks


def _regions(step: Step, name: str) -> dict[int, Region]:
    return {rank: step.ranks[rank].before[name].region for rank in step.before.ranks(name)}


def _norm_of(key: str, by_rank: _ByRank) -> float | None:
    """None for what lies neither as the parameter does, nor whole on each rank."""
    kept = [own[key] for own in by_rank.values() if key in own]
    if kept and kept[0].by_element:
        return math.hypot(*{each.value.region: each.norm for each in kept}.values())
    return kept[0].norm if len({each.norm for each in kept}) == 1 else None


def _differs(new: Kept | None, old: Kept | None) -> bool:
    if old is None or new is None:
        return old is not None and old.norm != 0
    parts = [each.value for each in (new, old) if isinstance(each.value, Part)]
    if len(parts) == 2 and parts[0].dtype == parts[1].dtype:
        return parts[0].digest != parts[1].digest
    return new.norm != old.norm


def _state_figure(step: Step, name: str, key: str, was: float, now: float) -> Figure:
    when = "after the resume" if step.resumes else "at the start of the step"
    how = "is not what the last step left" if now else "is zero"
    if key == "step" and now:
        how = f"is {now:g} and not {was:g}"
    cause = f"{_WORDS.get(key, key)} {how} {when}"
    error = abs(now - was) or math.inf
    return Figure(
        "optimizer state", name, error, cause=as_cause(cause), fit=Fit.of_numbers(now, was)
    )
