"""Data-parallel ranks must read different samples."""

import itertools
import math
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
        self._has_several_ranks = self._has_several_replicas = False
        self._has_seen_samples = self._some_share_the_work = False

    def feed(self, step: Step) -> Iterator[Result]:
        if step.resumes:
            yield from self._end_launch()
        self._steps_in_launch += 1
        self._has_several_ranks |= len(step.ranks) > 1
        self._has_several_replicas |= len(step.data_ranks) > 1
        self._has_seen_samples |= bool(step.samples())
        streaks = {}
        for pair in itertools.combinations(step.data_ranks, 2):
            if not _read_the_same(step, *pair):
                continue
            if _share_the_work(step, *pair):
                self._some_share_the_work = True
            else:
                since, steps = self._streaks.get(pair, (step.moment, 0))
                streaks[pair] = since, steps + 1
        self._streaks = streaks

    def finish(self) -> Iterator[Result]:
        yield from self._end_launch()
        if not self._has_several_replicas and self._has_several_ranks:
            return
        if not self._has_several_ranks:
            what = "whether replicas agree and read different samples"
            yield NotJudged(what, "as there is only one")
        elif not self._has_seen_samples:
            yield NotJudged(self.subject, "as none were seen")
        elif self._some_share_the_work:
            yield NotJudged(self.subject, "as some compute other losses from the same inputs")

    def _end_launch(self) -> Iterator[Result]:
        for (first, rank), (since, steps) in self._streaks.items():
            if steps >= min(2, self._steps_in_launch):
                after_resume = since.situation == "resuming"
                cause = causes.ranks_read_the_same(rank, first, after_resume)
                yield Compared(since, holds("samples", "", False, cause), [rank])
        self._steps_in_launch, self._streaks = 0, {}


def _read_the_same(step: Step, first: int, second: int) -> bool:
    ours, theirs = step.readers(first), step.readers(second)
    return 0 < len(ours) == len(theirs) and all(map(step.read_the_same, ours, theirs))


def _share_the_work(step: Step, first: int, second: int) -> bool:
    """Whether two ranks that got the same inputs have each computed the loss of another part.

    A model with hand-written context parallelism may be given whole sequences, and cut them itself.
    """
    if any(forward.random_state for forward in step.micro_batches(first)):
        return False
    if any(step.before.unequal_replicas(name) for name in step.before):
        return False
    ours, theirs = step.began[first].losses, step.began[second].losses
    if not all(map(math.isfinite, (*ours, *theirs))):
        return False
    return any(not math.isclose(a, b, rel_tol=1e-5) for a, b in zip(ours, theirs, strict=False))
