"""Judges a step that cannot be replayed by its effect: how it moves the model's weights.

The baseline begins each step with the command's weights, so both must make the same move, up to
rounding. How far that goes is measured as it is for the gradient, by the baseline's runs with its
weights moved by a rounding error. But an optimizer amplifies rounding, in three ways:

- Adam makes a whole step of the sign of a gradient that is nearly zero. In a small tensor that is
  too rare to show in a rerun, so the few worst elements are excused, unless they keep coming back.
- Weights in 16 bits follow masters that may not be seen. Each may be off by its last place.
- Muon orthogonalises in bf16, where the least difference sets off others of that size. A rerun with
  far larger moves sets them off too. Its median counts, which Adam's rare signs leave as it is.

An optimizer's state carries every earlier gradient. So the effect is judged only as long as the two
commands have read the same samples and got the same gradient.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from harness.causes import Cause
from harness.checkers.base import Baseline, Compared, Doubt, NotJudged, Required, Rerun, Result
from harness.checkers.effect_causes import is_plain, why_another_move
from harness.checkers.reducing_optimizers import judge_scale
from harness.events.recording import Recording
from harness.events.records import ELEMENTWISE_CLASSES
from harness.events.steps import Step
from harness.judge.tensors import distance, fit, norm, smallest_step
from harness.judge.trace import NOISE_MARGIN, Figure, Fit
from harness.judge.update import UPDATE_ROUNDINGS
from harness.judge.verdict import shortlist

MOST_EXCUSED = 3  # elements of a tensor, in one step
TIMES_EXCUSED = 2  # each of them, over the run
# Noise that is this share of the move comes from signs, and grows only as its cause's square root.
LARGE_NOISE, LARGE_NOISE_MARGIN = 1 / 8, 2.0
# So many weights in 16 bits do not all stay in their place by chance.
FEWEST_CHANGED = 32
# Of the weights whose gradient is unseen too. If rounding hides more, the run cannot agree.
MOST_HIDDEN_SHARE = 0.1


class CloserLook(NamedTuple):
    """A further run of the baseline, for as long as some move is outside its bound."""

    roundings: float  # by which its weights are moved
    margin: float
    is_for_bf16_steps: bool = False  # only its median counts, and only for matrices


LOOKS_IN_16_BITS = (CloserLook(1, NOISE_MARGIN), CloserLook(4, 1.0), CloserLook(-4, 1.0))
LOOKS_IN_32_BITS = (
    CloserLook(16, 2.0),
    CloserLook(-16, 2.0),
    CloserLook(2**11, NOISE_MARGIN, is_for_bf16_steps=True),
)


def judged_by_effect(run: Recording, baseline: Recording | None = None) -> frozenset[str]:
    """The parameters whose replay could say nothing, or something wrong.

    Without the baseline's recording, these are all of which that may turn out to be so.
    """
    is_distributed = baseline is None or baseline.steps[0].process.world_size > 1
    names = set()
    for step in run.taken:
        for name, groups in step.groups.items():
            optimizer = groups[0].optimizer
            is_of_a_shard = name in step.placed and optimizer.torch_class not in ELEMENTWISE_CLASSES
            needs_its_ranks = name in step.averaged or (optimizer.communicates and is_distributed)
            if is_of_a_shard or needs_its_ranks or optimizer.gradients != "grad":
                names.add(name)
    for step in baseline.taken if baseline else ():
        names.update(n for n, g in step.groups.items() if g[0].optimizer.gradients != "grad")
    return frozenset(names & run.trained)


@dataclass
class _Move:
    """Of one tensor in one step: how far the command's is from the baseline's."""

    fit: Fit
    error: float
    worst: dict[int, float]  # the squared errors of the elements that may be excused, by place
    allowance: float  # for the rounding of the weights themselves
    is_missing: bool  # no weight has changed, though many should have
    noise_bound: float = 0.0  # the most that a rerun has allowed in this step


class Effects:
    def __init__(self, run: Recording, baseline: Baseline) -> None:
        self._run, self._baseline = run, baseline
        self.names = judged_by_effect(run, baseline.run)
        self._eps = max(run.eps, baseline.run.eps)
        self._moves: dict[int, dict[str, _Move]] = {}  # by the number of a step
        self._figures: dict[int, dict[str, Figure]] = {}
        self._cannot_be_read: set[str] = set()
        for ours, theirs in zip(run.steps, baseline.run.steps, strict=False):
            if not self.names or bool(ours.skipping_ranks) != bool(theirs.skipping_ranks):
                break
            if not ours.skipping_ranks:
                self._moves[ours.number] = dict(self._compare(ours, theirs))

    def _compare(self, ours: Step, theirs: Step) -> Iterator[tuple[str, _Move]]:
        for name in filter(self.names.__contains__, ours.before):
            if ours.is_unfinished(name) or theirs.is_unfinished(self._their_name(name)):
                continue
            expected = self._expected_move(ours, name)
            if expected is None:
                self._cannot_be_read.add(name)
                continue
            yield name, _compared(ours.before.whole(name), ours.after.whole(name), expected)

    def _their_name(self, name: str) -> str:
        return self._baseline.run.steps[0].first_names.get(name, name)

    def _expected_move(self, step: Step, name: str) -> Tensor | None:
        move = _difference(step.after.whole(name), step.before.whole(name))
        moves = self._baselines_moves(self._baseline.run, step.number, name)
        return min(moves, key=lambda expected: distance(move, expected), default=None)

    def _baselines_moves(self, recording: Recording, number: int, name: str) -> list[Tensor]:
        """From the weights that it was given, and from those that it had left. Empty if not kept.

        An optimizer with unseen copies goes on from the latter. Which it does shows by which fits.
        """
        step, their_name = recording.steps[number - 1], self._their_name(name)
        if their_name not in step.before:
            return [torch.zeros(self._run.steps[number - 1].before.parts(name)[0].region.shape)]
        parts = (*step.before.parts(their_name), *step.after.parts(their_name))
        if step.is_unfinished(their_name) or not all(part.has_values for part in parts):
            return []
        given, new = step.before.whole(their_name), step.after.whole(their_name)
        earlier = [s for s in recording.steps[: number - 1] if their_name in s.after]
        left = earlier[-1].after.whole(their_name) if earlier else self._baselines_start(their_name)
        return [_difference(new, start) for start in (given, left) if start is not None]

    def _baselines_start(self, their_name: str) -> Tensor | None:
        first = self._baseline.run.steps[0]
        if their_name not in first.before:
            return None
        given = first.before.whole(their_name)
        return first.initial.laid_over(given, their_name) if their_name in first.initial else given

    def note_noise(self, moved: Recording, look: CloserLook | None = None) -> None:
        """From a run of the baseline whose weights were moved."""
        look = look or CloserLook(1, NOISE_MARGIN)
        for number, moves in self._moves.items():
            for name, move in moves.items() if number <= len(moved.steps) else ():
                again = self._baselines_moves(moved, number, name)
                first = self._baselines_moves(self._baseline.run, number, name)
                bounds = (_noise_bound(*pair, look) for pair in zip(again, first, strict=False))
                move.noise_bound = max(move.noise_bound, min(bounds, default=0.0))

    def calibrate(self, last_step: int) -> None:
        """The steps up to that one are to be judged. It runs the baseline if one of them fails."""
        self._moves = {number: m for number, m in self._moves.items() if number <= last_step}
        for look in LOOKS_IN_16_BITS if self._eps > 1e-4 else LOOKS_IN_32_BITS:
            self._work_out_figures()
            if not self._may_be_rounding():
                return
            how = Rerun(
                purpose="for the noise of its steps",
                steps=min(last_step + 1, len(self._baseline.run.steps)),
                jitter=look.roundings * self._eps,
            )
            with self._baseline.rerun(how) as moved:
                self.note_noise(moved, look)
        self._work_out_figures()

    def _work_out_figures(self) -> None:
        """A tensor's bound is its worst over the steps. The first, being all signs, sets none."""
        shares: dict[str, list[float]] = {}
        for moves in self._moves.values():
            for name, move in moves.items():
                if move.fit.truth > move.allowance:
                    shares.setdefault(name, []).append(move.noise_bound / move.fit.truth)
        excused: dict[str, Counter[int]] = {name: Counter() for name in self.names}
        self._figures = {}
        for number, moves in self._moves.items():
            self._figures[number] = figures = {}
            for name, move in moves.items():
                pooled = max(shares.get(name, [])[1:], default=0.0) * move.fit.truth
                bound = 0.0 if move.is_missing else move.allowance + max(move.noise_bound, pooled)
                error = _without_excused(move, bound, excused[name])
                # Without a size, `decide` adds none of the noise that it pools.
                figure = Figure("update", name, error, allowance=bound, size=0.0, fit=move.fit)
                if not figure.passes:
                    figure = figure._replace(cause=self._why(number, name))
                figures[name] = figure

    def _why(self, number: int, name: str) -> Cause:
        step = self._run.steps[number - 1]
        expected = self._expected_move(step, name)
        assert expected is not None
        earlier = [f[name] for n, f in self._figures.items() if n < number and name in f]
        was_right = any(map(_is_conclusive, earlier)) and all(f.passes for f in earlier)
        return why_another_move(step, name, expected, was_right)

    def _failures(self) -> list[tuple[int, Figure]]:
        figures = ((n, f) for n, by_name in self._figures.items() for f in by_name.values())
        return [(number, figure) for number, figure in figures if not figure.passes]

    def _may_be_rounding(self) -> bool:
        """Not if the first step that fails does so only in ways that rounding never takes."""
        failures = self._failures()
        return any(not is_plain(f.cause) for number, f in failures if number == failures[0][0])

    def vouches_for(self, name: str, share: float) -> bool:
        """Whether all moves are right, and a gradient that is so far off would show in its own."""
        figures = [by_name[name] for by_name in self._figures.values() if name in by_name]
        is_sharp = any(f.fit and f.bound < share / 2 * f.fit.truth for f in figures)
        return is_sharp and not self._failures()

    def results(self, why_it_may_differ: str) -> Iterator[Result]:
        """`why_it_may_differ` is empty unless the commands may be set up with other gradients."""
        if not self.names:
            return
        failures = self._failures()
        doubt = failures and (why_it_may_differ or self._why_the_baseline_differs(failures))
        if doubt:
            yield Doubt(doubt)
            return
        for number, figures in self._figures.items():
            step = self._run.steps[number - 1]
            for name, figure in figures.items():
                # What follows the first wrong step has not been held to all of the noise.
                if figure.passes or number == failures[0][0]:
                    yield Compared(step.moment, figure, step.before.ranks(name))
        if failures:
            return
        pairs = [(self._run.steps[n - 1], self._baseline.run.steps[n - 1]) for n in self._figures]
        yield from judge_scale(pairs, self.names, self._eps)
        if any(theirs.averaged for _, theirs in pairs):
            why = "as the baseline's optimizer reduces the gradients too"
            yield NotJudged("a fault that both have in that reduction", why)
        yield from self._what_is_left_out()

    def _why_the_baseline_differs(self, failures: Sequence[tuple[int, Figure]]) -> str:
        steps = self._baseline.run.steps
        for number, figure in failures:
            if number > failures[0][0]:
                break
            name = self._their_name(figure.tensor)
            step = steps[number - 1]
            is_unseen = self._run.steps[number - 1].has_unseen_gradient(figure.tensor)
            if is_unseen and any(name in other.altered for other in steps):
                return (
                    f"the baseline changes {name} between its steps, and in the command such a "
                    "change cannot be told from the step: turn it off in both"
                )
            if name in steps[0].initial and self._goes_on_from_its_copy(name):
                return (
                    f"the baseline steps its own copy of {name}, which starts from other values "
                    "than the command's: have both start from the same weights"
                )
            if name in step.changed:
                return f"the baseline could not be given the command's {name} at step {number}"
        return ""

    def _goes_on_from_its_copy(self, their_name: str) -> bool:
        first = self._baseline.run.steps[0]
        start = self._baselines_start(their_name)
        if start is None or not all(p.has_values for p in first.after.parts(their_name)):
            return False
        return distance(first.after.whole(their_name), start) <= distance(
            first.after.whole(their_name), first.before.whole(their_name)
        )

    def _what_is_left_out(self) -> Iterator[Result]:
        compared = {name for figures in self._figures.values() for name in figures}
        if lacking := tuple(sorted(self.names - compared)):
            why = "none of the steps could be set beside the baseline's: give more --steps"
            if self._cannot_be_read:
                why = "the baseline's weights after a step could not be read"
            yield Doubt(f"the update of {shortlist(lacking)} cannot be replayed, and {why}")
            return
        yield Required("update", self.names)
        for step in self._run.taken:
            if not self._figures.get(step.number):
                why = "as its effect on the weights could not be compared"
                yield NotJudged("the update", why, step.number)
        sharp, moving = set[str](), set[str]()
        for figures in self._figures.values():
            sharp.update(name for name, figure in figures.items() if _is_conclusive(figure))
            moving.update(name for name, f in figures.items() if f.fit and f.fit.truth)
        unseen = {n for s in self._run.taken for n in self.names if self._lacks_gradient(s, n)}
        blunt = (moving | unseen) - sharp
        if unseen:
            what = f"the gradient of {self._listed(unseen)} apart from its effect"
            yield NotJudged(what, "as it was not found, and Adam hides a wrong scale")
        if self._elements_in(blunt & unseen) > MOST_HIDDEN_SHARE * self._elements_in(
            self._run.trained
        ):
            yield Doubt(
                f"only the effect of the steps on {self._listed(blunt & unseen)} can be seen, "
                "and rounding hides it: raise the learning rate, or shorten its warm-up"
            )
        elif blunt:
            what = f"the update of {self._listed(blunt)}"
            yield NotJudged(what, "as rounding would hide a missing step")

    def _lacks_gradient(self, step: Step, name: str) -> bool:
        theirs = self._baseline.run.steps[step.number - 1 : step.number]
        return step.has_unseen_gradient(name) or any(
            other.has_unseen_gradient(self._their_name(name)) for other in theirs
        )

    def _listed(self, names: Iterable[str]) -> str:
        return shortlist(tuple(sorted(names)))

    def _elements_in(self, names: Iterable[str]) -> int:
        steps = ((name, next(s for s in self._run.steps if name in s.before)) for name in names)
        return sum(math.prod(step.before.parts(name)[0].region.shape) for name, step in steps)


def doubting_guesses(results: list[Result], runs: Iterable[Recording]) -> list[Result]:
    """A copy whose place is a guess is confirmed by passing. If it fails, it may lie elsewhere."""
    guessed = {
        name
        for run in runs
        for step in run.steps
        for name, groups in step.groups.items()
        if any(group.is_guessed for group in groups)
    }

    def is_in_doubt(result: Result) -> bool:
        if not isinstance(result, Compared):
            return False
        return result.figure.tensor in guessed and not result.figure.passes

    figures = [r.figure for r in results if isinstance(r, Compared) and is_in_doubt(r)]
    if not figures:
        return results
    names = shortlist(tuple(dict.fromkeys(figure.tensor for figure in figures)))
    doubt = Doubt(
        f"the {figures[0].quantity} of {names} would be wrong, but the optimizer's copies of them "
        "cannot be told from others with the same values: raise the learning rate, or --steps"
    )
    return [*(result for result in results if not is_in_doubt(result)), doubt]


def _is_conclusive(figure: Figure) -> bool:
    return figure.fit is not None and figure.bound < figure.fit.truth


def _difference(new: Tensor, old: Tensor) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(new.dtype, old.dtype), torch.float32)
    return new.to(dtype) - old.to(dtype)


def _compared(old: Tensor, new: Tensor, expected: Tensor) -> _Move:
    move = _difference(new, old)
    errors = (move - expected).abs().flatten()
    # A sign that rounding has turned is off by twice a step, and by no more.
    largest, places = errors.topk(min(MOST_EXCUSED, len(errors)))
    is_a_sign = largest <= 2.5 * expected.abs().max()
    worst = dict(
        zip(places[is_a_sign].tolist(), largest[is_a_sign].double().square().tolist(), strict=True)
    )
    sizes = torch.maximum(old.abs(), new.abs()).to(move.dtype)
    last_places = norm(sizes * torch.finfo(new.dtype).eps + smallest_step(new.dtype))
    should_change = (old + expected).to(new.dtype) != old
    return _Move(
        fit=fit(move, expected),
        error=norm(errors),
        worst=worst,
        allowance=last_places if new.element_size() < 4 else UPDATE_ROUNDINGS * last_places,
        is_missing=not move.any() and int(should_change.count_nonzero()) >= FEWEST_CHANGED,
    )


def _noise_bound(again: Tensor, first: Tensor, look: CloserLook) -> float:
    noise = distance(again, first)
    if look.is_for_bf16_steps:
        # The median size of a normal variable is two thirds of its spread.
        spread = 1.5 * (again - first).abs().median().item()
        noise = spread * math.sqrt(first.numel()) if first.ndim > 1 else 0.0
    if not math.isfinite(noise):
        return 0.0
    most = max(LARGE_NOISE_MARGIN * noise, NOISE_MARGIN * LARGE_NOISE * norm(first))
    return min(look.margin * noise, most)


def _without_excused(move: _Move, bound: float, times_excused: Counter[int]) -> float:
    """The error, less as many of its worst elements as it takes to pass, if that can be done."""
    squared, excused = move.error**2, []
    for place, squared_error in move.worst.items():
        if squared > bound**2 and times_excused[place] < TIMES_EXCUSED:
            squared -= squared_error
            excused.append(place)
    # What is left of a sum may be lost in its rounding.
    if not excused or not squared <= bound**2 + 1e-12 * move.error**2:
        return move.error
    times_excused.update(excused)
    return min(math.sqrt(max(squared, 0.0)), bound)
