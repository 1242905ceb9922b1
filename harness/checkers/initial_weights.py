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

from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Doubt, Need, Note, Rerun, Result
from harness.events.recording import Recording
from harness.events.records import whole_name
from harness.events.steps import Sharded, Step
from harness.judge.drawn import FEWEST_ELEMENTS, beginning, drawn_figures, repeated_figures
from harness.judge.tensors import distance, fit, identical, is_packed, norm
from harness.judge.trace import Figure
from harness.judge.verdict import CannotJudge, shortlist

# Weights that are computed, as by an SVD, may be rounded otherwise on shards.
FP32_ROUNDINGS = 1e-5
LEAST_SHARE_NAMED = 0.05  # of the values that are right, for the cause to mention them


class _Source(NamedTuple):
    """Where a parameter's first values can be read."""

    tensors: Sharded
    name: str  # a tied parameter has several


class _Shard(NamedTuple):
    rank: int
    name: str
    values: Tensor  # flat
    baselines: Tensor  # what the baseline draws in its place


class _Judged(NamedTuple):
    is_drawn: bool  # by the baseline; otherwise it is loaded or set
    figures: list[Figure]

    @property
    def passes(self) -> bool:
        return all(figure.passes for figure in self.figures)


class InitialWeights(Checker):
    subject = "the initial weights"
    events = (Step,)
    needs = (Need.RECORDING, Need.BASELINE)

    def feed(self, step: Step) -> Iterator[Result]:
        if step.number > 1 or not self.context.baseline.run.steps[0].initial:
            return
        try:
            judged = self._judge_all(is_fresh=False)
            if self.context.baseline.was_forked and not all(j.passes for j in judged.values()):
                judged = self._judge_all(is_fresh=True)
        except CannotJudge as error:
            yield Doubt(f"the initial weights differ, and with other random numbers {error}")
            return
        for outcome in judged.values():
            yield from (Compared(step.moment, figure, step.ranks) for figure in outcome.figures)
        if drawn := tuple(name for name, outcome in judged.items() if outcome.is_drawn):
            yield Note(
                f"the baseline draws other initial weights ({shortlist(drawn)}), "
                "so it was given the command's"
            )

    def _judge_all(self, is_fresh: bool) -> dict[str, _Judged]:
        first = self.context.baseline.run.steps[0]
        differing, loaded = first.initial, _loaded_in(first)
        how = Rerun(
            purpose="to see which weights it draws at random",
            steps=1,
            keeps_its_weights=True,
            other_random_numbers=True,
            is_fresh=is_fresh,
        )
        judged = {}
        with self.context.baseline.rerun(how) as redrawn:
            for name in differing:
                pairs = zip(_sources(self.context.run, name), _sources(redrawn, name), strict=False)
                for ours, again in pairs:
                    outcome = _judge(name, ours, differing, again, is_loaded=name in loaded)
                    if outcome.passes:
                        judged[name] = outcome
                        break
                    judged.setdefault(name, outcome)
            drawn = [name for name, outcome in judged.items() if outcome.is_drawn]
            for figure in self._repeats_among_placed(drawn, redrawn):
                judged[figure.tensor].figures.append(figure)
        return judged

    def _repeats_among_placed(self, drawn: list[str], redrawn: Recording) -> Iterator[Figure]:
        """Hand-written shards of one tensor have names of their own, as `up.weight[16:32]`."""
        step, by_tensor = self.context.run.steps[0], collections.defaultdict(list)
        for name in step.placed.intersection(drawn, step.before):
            again = next(_sources(redrawn, name))
            ours, theirs = step.before.whole(name), again.tensors.whole(again.name)
            shard = _Shard(step.before.ranks(name)[0], name, ours.flatten(), theirs.flatten())
            by_tensor[whole_name(name)].append(shard)
        for _, shards in sorted(by_tensor.items()):
            yield from _repeats(sorted(shards, key=lambda shard: shard[:2]))


def _loaded_in(step: Step) -> set[str]:
    """One that is loaded from another, as a moving average is, has been drawn with that one."""
    digests = {name: step.initial.parts(name)[0].digest for name in step.initial}
    copies = collections.Counter(digests.values())
    return {name for name in step.loaded if copies[digests.get(name, "")] == 1}


def _sources(run: Recording, name: str) -> Iterator[_Source]:
    """A parameter as its first update found it, and then as it was before the first pass.

    A pass may change it, as an embedding with a `max_norm` does. And a script may load it only
    after a trial pass. So it is enough if one of the two is right.
    """
    for step in run.steps:
        first_name = step.first_names.get(name, name)
        if first_name in step.before or first_name in step.working:
            yield _Source(step.before if first_name in step.before else step.working, first_name)
            break
    if name in run.steps[0].initial:
        yield _Source(run.steps[0].initial, name)


def _judge(
    name: str, ours: _Source, differing: Sharded, again: _Source, is_loaded: bool
) -> _Judged:
    commands, redrawn = ours.tensors.whole(ours.name), again.tensors.whole(again.name)
    baselines = differing.laid_over(commands, name)
    if is_loaded or identical(redrawn, baselines.to(redrawn.dtype)):
        return _Judged(is_drawn=False, figures=[_fixed_figure(name, commands, baselines)])
    figures = list(_drawn_figures(name, commands, baselines, redrawn))
    return _Judged(is_drawn=True, figures=[*figures, *_repeated_shards(name, ours, redrawn)])


def _fixed_figure(name: str, ours: Tensor, theirs: Tensor, rows: int | None = None) -> Figure:
    """`rows` is their number, if these are only some of a tensor's."""
    if is_packed(theirs):
        error = float(not identical(ours, theirs))
        return Figure("initial weights", name, error, cause=causes.starts_from_other_weights(rows))
    allowance, error = FP32_ROUNDINGS * norm(theirs), distance(ours, theirs)
    # Either may have been rounded to 16 bits, as an engine does before it makes its master copy.
    rounded = [distance(ours.to(dtype), theirs.to(dtype)) for dtype in (torch.bfloat16, torch.half)]
    if min(error, *rounded) <= allowance:
        error = min(error, *rounded)
    share_right = float((ours == theirs)[theirs != 0].float().mean())
    if share_right > LEAST_SHARE_NAMED:
        cause = causes.starts_from_other_weights(rows, share_right=share_right)
    else:
        spreads = float(ours.float().std()), float(theirs.float().std())
        cause = causes.starts_from_other_weights(rows, spreads=spreads)
    return Figure("initial weights", name, error, allowance, cause=cause, fit=fit(ours, theirs))


def _drawn_figures(name: str, ours: Tensor, theirs: Tensor, redrawn: Tensor) -> Iterator[Figure]:
    """A loaded embedding may have been given new rows, and a drawn one a row of zeros."""
    if theirs.ndim > 1 and theirs[0].numel() >= FEWEST_ELEMENTS and redrawn.shape == theirs.shape:
        is_fixed = (redrawn == theirs).flatten(1).all(1)
        if is_fixed.any():
            yield _fixed_figure(name, ours[is_fixed], theirs[is_fixed], rows=int(is_fixed.sum()))
            ours, redrawn = ours[~is_fixed], redrawn[~is_fixed]
    if not is_packed(redrawn):
        yield from drawn_figures(name, ours.flatten(), redrawn, "the baseline's")


def _repeated_shards(name: str, ours: _Source, redrawn: Tensor) -> Iterator[Figure]:
    shards = []
    for region, (rank, *_) in ours.tensors.replicas[ours.name].items():
        if region.is_whole or region.shape != redrawn.shape or is_packed(redrawn):
            break
        values = ours.tensors.store.values(ours.tensors.by_rank[rank][ours.name])
        shards.append(_Shard(rank, name, values, region.of(redrawn)))
    return _repeats(shards)


def _repeats(shards: list[_Shard]) -> Iterator[Figure]:
    """No shard may repeat another, unless the baseline's weights are tiled there on purpose."""
    beginnings: dict[int, tuple[float, ...]] = {}
    baseline_beginnings = set()
    for rank, name, values, baselines in shards:
        if beginning(baselines) not in baseline_beginnings:
            yield from repeated_figures(name, values, beginnings)
        baseline_beginnings.add(beginning(baselines))
        beginnings[rank] = beginning(values)
