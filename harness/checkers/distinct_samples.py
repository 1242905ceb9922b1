"""Data-parallel ranks must read different samples."""

import itertools
from collections.abc import Iterator

from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Context, NotJudged, Result
from harness.events.steps import Step
from harness.judge.tensors import holds
from harness.judge.trace import Moment


class DistinctSamples(Checker):
    """Once may be chance, so two ranks must read the same from some step to the launch's end."""

    subject = "whether the ranks read different samples"
    events = (Step,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps_in_launch = 0
        # By pair of ranks: since when they have read the same, and in how many steps.
        self._streaks: dict[tuple[int, int], tuple[Moment, int]] = {}
        self._has_several_ranks = self._has_seen_samples = False

    def feed(self, step: Step) -> Iterator[Result]:
        if step.resumes:
            yield from self._end_launch()
        self._steps_in_launch += 1
        self._has_several_ranks |= len(step.data_ranks) > 1
        self._has_seen_samples |= bool(step.samples())
        streaks = {}
        for pair in itertools.combinations(step.data_ranks, 2):
            if step.read_the_same(*pair):
                since, steps = self._streaks.get(pair, (step.moment, 0))
                streaks[pair] = since, steps + 1
        self._streaks = streaks

    def finish(self) -> Iterator[Result]:
        yield from self._end_launch()
        if not self._has_several_ranks:
            what = "whether replicas agree and read different samples"
            yield NotJudged(what, "as there is only one")
        elif not self._has_seen_samples:
            yield NotJudged(self.subject, "as none were seen")

    def _end_launch(self) -> Iterator[Result]:
        for (first, rank), (since, steps) in self._streaks.items():
            if steps >= min(2, self._steps_in_launch):
                after_resume = since.situation == "resuming"
                cause = causes.ranks_read_the_same(rank, first, after_resume)
                yield Compared(since, holds("samples", "", False, cause), [rank])
        self._steps_in_launch, self._streaks = 0, {}
