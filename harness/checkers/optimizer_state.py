"""A step must start from the optimizer state that the last step left, across a resume too."""

import functools
import math
from collections.abc import Iterator, Mapping

from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Context, Need, Note, Result
from harness.events.records import StateEntry
from harness.events.steps import Step
from harness.judge.trace import Figure, Fit

# Of a state that was cut into other slices, as a share of its norm.
RESHARDED_TOLERANCE = 1e-4

_ByRank = Mapping[int, Mapping[str, StateEntry]]


class OptimizerState(Checker):
    subject = "the optimizer's state"
    events = (Step,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_step_of: dict[str, Step] = {}  # with several optimizers, these differ

    @functools.cached_property
    def _resets(self) -> set[tuple[int, str]]:
        return intended_resets(self.context)

    def feed(self, step: Step) -> Iterator[Result]:
        for name in step.before:
            if name not in self._last_step_of:
                continue
            change = _change(self._last_step_of[name], step, name)
            if change and (step.number, name) in self._resets:
                yield Note("the script resets its optimizer's state, as the baseline does")
            else:
                yield change or Compared(step.moment, Figure("optimizer state", name, 0.0))
        self._last_step_of |= dict.fromkeys(step.after, step)


def intended_resets(context: Context) -> set[tuple[int, str]]:
    """The steps and parameters at which the baseline's script changes the state too.

    A new launch is never excused: the baseline may have lost its state in the same way.
    """
    if not context.offers(Need.BASELINE):
        return set()
    launches = {s.number for s in context.run.steps if s.resumes and s.process.is_new_launch}
    return {
        (step.number, name)
        for last, step, name in context.baseline.run.successive()
        if step.number not in launches and _change(last, step, name)
    }


def _change(last: Step, step: Step, name: str) -> Compared | None:
    """The first key that differs. The moments come before the step count."""
    old, new = last.state_after(name), step.state_before(name)
    if old == new or last.has_unseen_gradient(name) != step.has_unseen_gradient(name):
        return None
    is_resharded = last.after.replicas[name] != step.before.replicas[name]
    # The state of a copy that is cut anew cannot be followed. The replay keeps its own, and judges.
    entries = (entry for by_key in (*old.values(), *new.values()) for entry in by_key.values())
    if any(entry.copys_digest for entry in entries) and _copies(last, name) != _copies(step, name):
        return None
    keys = {key for entries in old.values() for key in entries}
    for key in sorted(keys, key=lambda key: (key == "step", key)):
        if is_resharded:
            was, now = _summary(key, old), _summary(key, new) or (0.0, 0.0)
            if was and not math.dist(was, now) <= RESHARDED_TOLERANCE * was[0]:
                return _failure(step, name, key, was=was[0], now=now[0], ranks=list(new))
        elif ranks := [rank for rank in new if _differs(new[rank].get(key), old[rank].get(key))]:
            entry = new[ranks[0]].get(key, StateEntry(norm=0.0))
            was_norm = old[ranks[0]][key].norm
            return _failure(step, name, key, was=was_norm, now=entry.norm, ranks=ranks)
    return None


def _copies(step: Step, name: str) -> list[object]:
    """How the ranks have cut the copies that hold a parameter."""
    return [
        (e.before[name].region, e.shard_shapes.get(name)) for e in step.stepped if name in e.before
    ]


def _summary(key: str, by_rank: _ByRank) -> tuple[float, float] | None:
    """The norm and the projection of the whole tensor, which do not depend on its sharding.

    None for what lies neither as the parameter does, nor whole on each rank.
    """
    entries = [entries[key] for entries in by_rank.values() if key in entries]
    if entries and entries[0].projection is not None:
        slices = {entry.part.region: entry for entry in entries if entry.part}.values()
        norm = math.hypot(*(entry.norm for entry in slices))
        return norm, sum(entry.projection or 0.0 for entry in slices)
    if len({entry.norm for entry in entries}) == 1:
        return entries[0].norm, 0.0
    return None


def _differs(new: StateEntry | None, old: StateEntry | None) -> bool:
    if old is None:
        return False
    if new is None:
        return old.norm != 0
    if new.copys_digest or old.copys_digest:
        return new.copys_digest != old.copys_digest
    if new.part and old.part and new.part.dtype == old.part.dtype:
        return new.part.digest != old.part.digest
    return new.norm != old.norm


def _failure(step: Step, name: str, key: str, was: float, now: float, ranks: list[int]) -> Compared:
    if key == "step" and now:
        cause = causes.other_step_count(count=now, expected=was, after_resume=step.resumes)
    else:
        cause = causes.optimizer_state_changed(key, is_zero=not now, after_resume=step.resumes)
    error = abs(now - was) or math.inf
    figure = Figure("optimizer state", name, error, cause=cause, fit=Fit.of_numbers(now, was))
    return Compared(step.moment, figure, ranks)
