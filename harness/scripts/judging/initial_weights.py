"""The command must start from the baseline's weights, or from another draw of them.

The baseline is given the command's weights, which would copy a fault in them too. So it first
writes down its own, wherever they differ. It then runs once more with other random numbers. What
comes out the same was loaded or set, and the command must have the same values. The rest was
drawn, and the command's must look like a draw from the same distribution.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from harness.causes import as_cause
from harness.judge.drawn import FEWEST_ELEMENTS, beginning, drawn_figures, repeated_figures
from harness.judge.tensors import distance, fit, identical, is_packed, norm
from harness.judge.trace import Figure
from harness.judge.verdict import CannotJudge, shortlist
from harness.scripts.judging.baseline_runs import BaselineRuns
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Spread

# Weights that are computed, as by an SVD, may be rounded otherwise on shards.
FP32_ROUNDINGS = 1e-5


def judge_initial_weights(
    run: Recording, baseline: Recording, runs: BaselineRuns, sheet: Sheet
) -> None:
    first = baseline.steps[0]
    differing = first.initial
    if not differing.of:
        return
    # One that is loaded from another, as a moving average is, has been drawn with that one.
    copies = collections.Counter(differing.parts(name)[0].digest for name in differing.of)
    loaded = {name for name in first.opening.loaded if copies[differing.parts(name)[0].digest] == 1}
    try:
        drawn = _judge(run, differing, loaded, runs, sheet)
    except CannotJudge as error:
        sheet.doubt(f"the initial weights differ, and with other random numbers {error}")
        return
    if drawn:
        sheet.note(
            f"the baseline draws other initial weights ({shortlist(tuple(drawn))}), "
            "so it was given the command's"
        )


def _judge(
    run: Recording, differing: Spread, loaded: set[str], runs: BaselineRuns, sheet: Sheet
) -> list[str]:
    """Returns the names of those that were drawn."""
    step, drawn = run.steps[0], []
    with runs.drawn_anew() as anew:
        for name in differing.of:
            views = zip(_at_the_start(run, name), _at_the_start(anew, name), strict=False)
            outcomes = [
                _compared(name, ours, differing, again, name in loaded) for ours, again in views
            ]
            if not outcomes:
                continue
            is_drawn, figures = next((each for each in outcomes if _pass(each[1])), outcomes[0])
            if is_drawn:
                drawn.append(name)
            for figure in figures:
                sheet.add(step, figure, () if _pass([figure]) else step.ranks)
    return drawn


class _Held(NamedTuple):
    spread: Spread
    name: str  # a tied parameter has several


def _at_the_start(run: Recording, name: str) -> Iterator[_Held]:
    """A parameter as its first update found it, and then as it was before the first pass.

    A pass may change it, as an embedding with a `max_norm` does. And a script may load it only
    after a trial pass.
    """
    for step in run.steps:
        key = step.opening.first_names.get(name, name)
        if found := [spread for spread in (step.before, step.working[-1]) if key in spread]:
            yield _Held(found[0], key)
            break
    if name in run.steps[0].initial:
        yield _Held(run.steps[0].initial, name)


def _compared(
    name: str, held: _Held, differing: Spread, held_again: _Held, is_loaded: bool
) -> tuple[bool, list[Figure]]:
    """Whether the baseline draws it, and the figures."""
    ours, again = (each.spread.whole(each.name) for each in (held, held_again))
    theirs = differing.laid_over(ours, name)
    if is_loaded or identical(again, theirs.to(again.dtype)):
        return False, [_fixed_figure(name, ours, theirs, "the baseline loads or sets them")]
    figures = list(_partly_drawn_figures(name, ours, theirs, again))
    return True, [*figures, *_repeated_shards(name, *held, again)]


def _pass(figures: list[Figure]) -> bool:
    return all(figure.error <= figure.allowance for figure in figures)


def _fixed_figure(name: str, ours: Tensor, theirs: Tensor, why: str) -> Figure:
    cause = f"{why}, and the command starts from others"
    if is_packed(theirs):
        return Figure(
            "initial weights", name, float(not identical(ours, theirs)), cause=as_cause(cause)
        )
    # Either may have been rounded to 16 bits, as an engine does before it makes its master copy.
    roundings = [(ours, theirs)]
    roundings += [(ours.to(dtype), theirs.to(dtype)) for dtype in (torch.bfloat16, torch.half)]
    errors = [distance(*pair) for pair in roundings]
    if (right := float((ours == theirs)[theirs != 0].float().mean())) > 0.05:
        cause += f": only {right:.0%} of the values are the same"
    else:
        cause += f", with a spread of {ours.float().std():.2g} and not {theirs.float().std():.2g}"
    allowance = FP32_ROUNDINGS * norm(theirs)
    error = min(errors) if min(errors) <= allowance else errors[0]
    return Figure(
        "initial weights", name, error, allowance, cause=as_cause(cause), fit=fit(ours, theirs)
    )


def _partly_drawn_figures(
    name: str, ours: Tensor, theirs: Tensor, again: Tensor
) -> Iterator[Figure]:
    """A loaded embedding may have been given new rows, and a drawn one a row of zeros."""
    if theirs.ndim > 1 and theirs[0].numel() >= FEWEST_ELEMENTS and again.shape == theirs.shape:
        is_fixed = (again == theirs).flatten(1).all(1)
        if is_fixed.any():
            why = f"the baseline loads or sets {int(is_fixed.sum())} of their rows"
            yield _fixed_figure(name, ours[is_fixed], theirs[is_fixed], why)
            ours, again = ours[~is_fixed], again[~is_fixed]
    if not is_packed(again):
        yield from drawn_figures(name, ours.flatten(), again, "the baseline's")


def _repeated_shards(name: str, spread: Spread, key: str, again: Tensor) -> Iterator[Figure]:
    """Unless the baseline's repeat there too, as weights that are tiled on purpose do."""
    earlier: dict[int, tuple[float, ...]] = {}
    seen_in_the_baseline = set()
    for region, (holder, *_) in spread.of[key].items():
        values = spread.blobs.values(holder.part)
        if region.is_whole or region.shape != again.shape or is_packed(again):
            return
        if (start := beginning(region.of(again))) not in seen_in_the_baseline:
            yield from repeated_figures(name, values, earlier)
        seen_in_the_baseline.add(start)
        earlier[holder.rank] = beginning(values)
