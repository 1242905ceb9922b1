"""The new weights must be what torch's own optimizer makes of the same gradient.

Adam, SGD and their like step each element by itself, so each rank has replayed its own slices.
This checker joins what they found. `whole_update.py` has the other optimizers.
"""

import math
from collections.abc import Iterator

import torch

from harness.causes import scripts as causes
from harness.causes import updates as update_causes
from harness.checkers.base import (
    Checker,
    Compared,
    Context,
    Doubt,
    Need,
    NotJudged,
    Required,
    Result,
)
from harness.events.records import Update
from harness.events.steps import Step
from harness.judge.merging import merged
from harness.judge.slices import Region
from harness.judge.tensors import exact, holds
from harness.judge.trace import Figure


class Updates(Checker):
    subject = "the update"
    events = (Step,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_gradients = self._has_nonzero_gradients = self._has_met_an_inf = False
        self._is_conclusive = False  # a missing step would have shown, or more is said elsewhere
        self._with_wrong_state: list[str] = []  # after the latest step

    def feed(self, step: Step) -> Iterator[Result]:
        if step.is_skipped or self._has_met_an_inf:
            return
        norms = [g.norm for by_rank in step.gradient_slices.values() for g in by_rank.values()]
        self._has_gradients |= bool(norms)
        self._has_nonzero_gradients |= any(norms)
        if not all(map(math.isfinite, norms)):
            self._has_met_an_inf = self._is_conclusive = True
            yield Doubt(f"at step {step.number} the optimizer was given an inf or a NaN")
            return
        yield Required("update", list(step.gradients))
        for event in step.stepped:
            self._is_conclusive |= bool(event.to_replay_whole or event.replay_error)
            if event.replay_error:
                yield Doubt(event.replay_error)
        # A new launch replays from the state that it has loaded, and so would not notice.
        for name in self._with_wrong_state if step.resumes else ():
            figure = holds("update", name, False, causes.wrong_state_before_the_resume())
            yield Compared(step.moment, figure, step.before.ranks(name))
        updates = (item for event in step.stepped for item in event.updates.items())
        self._with_wrong_state = [name for name, update in updates if update.state_is_off]
        figures = _replayed_figures(step)
        self._is_conclusive |= would_show_a_missing_step(figures)
        for figure in (*figures, *_resting_figures(step)):
            yield Compared(step.moment, figure, step.before.ranks(figure.tensor))

    def finish(self) -> Iterator[Result]:
        if self._has_gradients and not self._has_nonzero_gradients:
            yield Doubt(
                "every gradient is exactly zero, so the script learns nothing: look at its loss"
            )
        elif self._has_gradients and not self._is_conclusive:
            yield too_small_to_judge(self.context)


def would_show_a_missing_step(figures: list[Figure]) -> bool:
    if not all(figure.passes for figure in figures):
        return True
    move = math.hypot(*(figure.size for figure in figures))
    if not any(figure.error for figure in figures):
        return move > 0
    return math.hypot(*(figure.bound for figure in figures)) < move


def too_small_to_judge(context: Context) -> Result:
    why = "as the steps are too small to tell from rounding"
    if context.offers(Need.BASELINE):  # so the gradient has been judged at least
        return NotJudged("the update", why)
    return Doubt(f"nothing can be said, {why}")


def in_the_scripts_terms(figure: Figure, step: Step) -> Figure:
    """Allows for a compiled kernel, and names the script's optimizer in the cause."""
    group = step.groups[figure.tensor][0]
    optimizer, betas = group.optimizer, group.settings.get("betas")
    is_from_a_library = optimizer.torch_class and optimizer.name not in (
        optimizer.torch_class,
        "Adam",
    )
    is_compiled = group.settings.get("capturable") or step.process.compiles_functions
    if betas and (is_from_a_library or is_compiled):
        # Such an Adam keeps its betas in fp32, so `1 - beta` loses digits.
        share = torch.finfo(torch.float32).eps / (1 - max(betas))
        figure = figure._replace(allowance=figure.allowance + share * figure.size)
    if figure.cause and figure.cause.is_a(update_causes.another_step):
        may_take_shards = optimizer.torch_class is None and step.before.is_split(figure.tensor)
        return figure._replace(
            cause=causes.steps_otherwise_unsharded(optimizer.name, may_take_shards)
        )
    return figure


def _replayed_figures(step: Step) -> list[Figure]:
    """One for each parameter. Of replicas that replayed the same slice, the worst counts."""
    slices: dict[str, dict[Region, Update]] = {}
    for event in step.stepped:
        for name, update in event.updates.items():
            by_region, region = slices.setdefault(name, {}), event.before[name].region
            if region not in by_region or not update.error <= by_region[region].error:
                by_region[region] = update
    figures = []
    for name, by_region in slices.items():
        updates = by_region.values()
        figure = merged(
            [
                Figure("update", name, u.error, u.allowance, cause=u.cause, fit=u.fit)
                for u in updates
            ]
        )
        noise = math.hypot(*(update.noise for update in updates))
        move = math.hypot(*(update.fit.truth for update in updates))
        figures.append(in_the_scripts_terms(figure._replace(noise=noise, size=move), step))
    return figures


def _resting_figures(step: Step) -> Iterator[Figure]:
    for name in step.groups:
        if name in step.gradients or step.has_unseen_gradient(name):
            continue
        if step.after.digests(name) == step.before.digests(name):
            yield Figure("update", name, 0.0)
        else:
            after, before = {name: step.after.whole(name)}, {name: step.before.whole(name)}
            yield from exact("update", after, before, causes.moved_without_a_gradient())
