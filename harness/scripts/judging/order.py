"""Hands a baseline the command's order of samples, and checks that this order is a sound one."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from harness.judge.tensors import holds
from harness.scripts.judging.samples import why_repeated
from harness.scripts.judging.sheet import Sheet
from harness.scripts.recording import Recording, Step
from harness.scripts.records import Draw


class _Swap(NamedTuple):
    step: Step  # the command's
    rank: int  # the baseline's, as is the draw
    draw: Draw
    indices: list[int]  # the command's


class Handover:
    """Two shuffles differ from the first step on. That is set-up, and no fault."""

    def __init__(self, run: Recording, baseline: Recording) -> None:
        self._swaps: list[_Swap] = []
        for step, other in zip(run.steps, baseline.steps, strict=False):
            theirs = _draws(other)
            for cleared_too in (False, True):
                indices = [index for _, draw in _draws(step, cleared_too) for index in draw.indices]
                if len(indices) == sum(len(draw.indices) for _, draw in theirs):
                    left = iter(indices)
                    self._swaps += (
                        _Swap(step, rank, draw, list(itertools.islice(left, len(draw.indices))))
                        for rank, draw in theirs
                    )
                    break

    @property
    def helps(self) -> bool:
        first = [swap for swap in self._swaps if swap.step.number == 1]
        return _sorted(first, handed=True) != _sorted(first, handed=False)

    def covers(self, step: Step) -> bool:
        return any(swap.step is step for swap in self._swaps)

    @property
    def draws(self) -> dict[int, dict[int, list[int]]]:
        table: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        for swap in self._swaps:
            table[swap.rank][swap.draw.number] = swap.indices
        return dict(table)

    def judge(self, sheet: Sheet) -> None:
        sheet.note("the baseline's DataLoader was given the command's order of samples")
        if sheet.has_fault_in("samples"):  # which says more than the repeats that follow from it
            return
        epochs = [list(own) for _, own in itertools.groupby(self._swaps, lambda s: s.draw.epoch)]
        for epoch in epochs:
            _judge_repeats(epoch, sheet)
        for earlier, later in itertools.pairwise(epochs):
            steps = list(zip(_by_step(earlier), _by_step(later), strict=False))
            ours, theirs = (
                all(_sorted(a, h) == _sorted(b, h) for a, b in steps) for h in (True, False)
            )
            if ours and not theirs:
                why = why_repeated(later[0].step, earlier[0].step)
                cause = f"it reads the samples of step {earlier[0].step.number} again: {why}"
                sheet.add(later[0].step, holds("samples", "", False, cause), later[0].step.replicas)


def _draws(step: Step, cleared_too: bool = False) -> list[tuple[int, Draw]]:
    draws = ((rank, each.draw) for rank, each in step.all_passes(cleared_too))
    return [(rank, draw) for rank, draw in draws if draw and draw.indices]


def _by_step(swaps: list[_Swap]) -> list[list[_Swap]]:
    return [list(own) for _, own in itertools.groupby(swaps, lambda swap: swap.step)]


def _sorted(swaps: list[_Swap], handed: bool) -> list[int]:
    return sorted(index for s in swaps for index in (s.indices if handed else s.draw.indices))


def _judge_repeats(epoch: list[_Swap], sheet: Sheet) -> None:
    so_far: list[_Swap] = []
    for swaps in _by_step(epoch):
        so_far += swaps
        ours, theirs = (len(set(_sorted(so_far, handed))) for handed in (True, False))
        is_padded = theirs < len(_sorted(so_far, handed=False))
        if ours < theirs and not is_padded and swaps[0].draw.never_repeats:
            step = swaps[0].step
            why = "the ranks overlap, as with a seed for each rank or no distributed sampler"
            if any(swap.step.resumes for swap in so_far):
                why = "the order and the place in the data are not restored after the resume"
            cause = f"it has read {theirs - ours} of this epoch's samples twice: {why}"
            sheet.add(step, holds("samples", "", False, cause), step.replicas)
            return
