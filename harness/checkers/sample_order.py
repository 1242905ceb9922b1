"""The command must take as many steps as the baseline, and in a sound order of samples.

Two shuffles differ from the first step on, which is no fault. So the baseline's DataLoader is given
the command's indices. That would copy a fault in the order too. The order is therefore held to what
the baseline's own had: no sample twice in an epoch, and another order in each epoch.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Doubt, Need, Note, NotJudged, Result
from harness.events.recording import Recording
from harness.events.records import Batch
from harness.events.sample_readers import in_turns
from harness.events.steps import Step
from harness.judge.tensors import holds


class Swap(NamedTuple):
    """A batch of the baseline's, and the command's indices that take the place of its own."""

    rank: int
    batch: Batch
    indices: list[int]


def swaps_by_step(run: Recording, baseline: Recording) -> dict[int, list[Swap]]:
    """For the steps in which both drew as many indices from a DataLoader."""
    found = {}
    for step, other in zip(run.steps, baseline.steps, strict=False):
        theirs = _batches(other, each_once=True)
        count = sum(len(batch.indices or ()) for _, batch in theirs)
        for each_once, cleared_too in itertools.product((False, True), repeat=2):
            batches = _batches(step, cleared_too=cleared_too, each_once=each_once)
            ours = [index for _, batch in batches for index in batch.indices or ()]
            if ours and len(ours) == count:
                unused = iter(ours)
                found[step.number] = [
                    Swap(rank, batch, list(itertools.islice(unused, len(batch.indices or ()))))
                    for rank, batch in theirs
                ]
                break
    return found


def indices_to_draw(
    swaps_of: Mapping[int, Sequence[Swap]], baseline: Recording
) -> dict[int, dict[int, list[int]]]:
    """By the baseline's rank and the number of a batch, the indices that take its own's place.

    Under model parallelism several ranks draw one batch, some of them only for its labels, and a
    rank may draw it once for each of its chunks. All of them must be given the same.
    """
    found: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
    # By rank and by their own indices, the numbers of the batches that wait for their step.
    waiting: dict[tuple[int, tuple[int, ...]], list[int]] = collections.defaultdict(list)
    for step in baseline.steps:
        swaps = swaps_of.get(step.number, ())
        for swap in swaps:
            found[swap.rank][swap.batch.number] = swap.indices
        if len(step.ranks) == 1:
            continue
        for rank, began in step.began.items():
            for batch in began.batches:
                waiting[rank, tuple(batch.indices or ())].append(batch.number)
        for swap, rank in itertools.product(swaps, step.ranks):
            for number in waiting.pop((rank, tuple(swap.batch.indices or ())), ()):
                found[rank].setdefault(number, swap.indices)
    return dict(found)


def commands_indices(swaps: Sequence[Swap]) -> list[int]:
    return sorted(index for swap in swaps for index in swap.indices)


def baselines_indices(swaps: Sequence[Swap]) -> list[int]:
    return sorted(index for swap in swaps for index in swap.batch.indices or ())


def _batches(step: Step, each_once: bool, cleared_too: bool = False) -> list[tuple[int, Batch]]:
    """`each_once` is for ranks that draw the same indices, in order to share the work on them."""
    by_rank: dict[int, list[Batch]] = {}
    drawn = []
    for rank in step.data_ranks:
        for reader in step.readers(rank)[:1]:
            passes = step.micro_batches(reader, cleared_too)
            batches = [p.batch for p in passes if p.batch and p.batch.indices]
            indices = [batch.indices for batch in batches]
            if not (each_once and indices in drawn):
                by_rank[reader] = batches
                drawn.append(indices)
    return in_turns(by_rank)


_Epoch = dict[int, list[Swap]]  # by the number of each step that has batches in it


class SampleOrder(Checker):
    subject = "the order of the samples"
    events = (Step,)
    needs = (Need.RECORDING, Need.BASELINE)

    def finish(self) -> Iterator[Result]:
        if unordered := self.context.baseline.unordered_run:
            yield Note("the baseline's DataLoader was given the command's order of samples")
            epochs = _epochs(swaps_by_step(self.context.run, unordered))
            for epoch in epochs:
                yield from self._judge_repeats_within(epoch)
            for earlier, later in itertools.pairwise(epochs):
                yield from self._judge_repeated_order(earlier, later)
        yield from self._judge_length()

    def _judge_repeats_within(self, epoch: _Epoch) -> Iterator[Result]:
        ours, theirs, count, has_resumed = set(), set(), 0, False
        for number, swaps in epoch.items():
            step = self.context.run.steps[number - 1]
            has_resumed |= step.resumes
            ours.update(commands_indices(swaps))
            theirs.update(baselines_indices(swaps))
            count += len(baselines_indices(swaps))
            is_padded = len(theirs) < count
            if len(ours) < len(theirs) and not is_padded and swaps[0].batch.never_repeats:
                yield _failure(
                    step, causes.samples_read_twice(len(theirs) - len(ours), has_resumed)
                )
                return

    def _judge_repeated_order(self, earlier: _Epoch, later: _Epoch) -> Iterator[Result]:
        pairs = list(zip(earlier.values(), later.values(), strict=False))
        ours_repeats = all(commands_indices(a) == commands_indices(b) for a, b in pairs)
        theirs_repeats = all(baselines_indices(a) == baselines_indices(b) for a, b in pairs)
        if ours_repeats and not theirs_repeats:
            first, step = (self.context.run.steps[min(epoch) - 1] for epoch in (earlier, later))
            cause = causes.step_read_again(first.number, why_repeated(step, first))
            yield _failure(step, cause)

    def _judge_length(self) -> Iterator[Result]:
        run, baseline = self.context.run, self.context.baseline.run
        ours, theirs = len(run.steps), len(baseline.steps)
        if baseline.doubt:
            yield Doubt(baseline.doubt)
        elif ours > theirs >= self.context.steps_asked_for:  # it ran on only to reach a launch
            if any(step.resumes for step in run.steps[theirs:]):
                yield Doubt(f"the baseline ends after {theirs} steps, before the resume")
            else:
                yield NotJudged(f"the gradient after step {theirs}", "where the baseline ends")
        elif ours > theirs:
            yield _failure(run.steps[theirs], causes.ends_late(baseline_steps=theirs))
        elif ours < theirs and not run.doubt:
            yield _failure(run.steps[-1], causes.ends_early(steps=ours))


def _epochs(swaps_of: dict[int, list[Swap]]) -> list[_Epoch]:
    numbered = [(number, swap) for number, swaps in swaps_of.items() for swap in swaps]
    epochs = []
    for _, members in itertools.groupby(numbered, key=lambda item: item[1].batch.epoch):
        epoch: _Epoch = {}
        for number, swap in members:
            epoch.setdefault(number, []).append(swap)
        epochs.append(epoch)
    return epochs


def _failure(step: Step, cause: Cause) -> Compared:
    return Compared(step.moment, holds("samples", "", False, cause), step.data_ranks)


def why_repeated(step: Step, earlier: Step) -> Cause:
    """Of a step that reads an earlier one's samples."""
    if step.resumes:
        return causes.data_position_lost()
    now, then = _first_batch(step), _first_batch(earlier)
    if now is None or then is None:
        return causes.baseline_does_not_repeat()
    if now.epoch == then.epoch:
        return causes.loader_repeats()
    if now.sampler_epoch is not None and now.sampler_epoch == then.sampler_epoch:
        return causes.no_set_epoch()
    return causes.same_order_each_epoch()


def _first_batch(step: Step) -> Batch | None:
    return next((forward.batch for _, forward in step.all_micro_batches() if forward.batch), None)
