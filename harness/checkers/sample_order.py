"""The command must take as many steps as the baseline, and in a sound order of samples.

Two shuffles differ from the first step on, which is no fault. So the baseline's DataLoader is given
the command's indices. That would copy a fault in the order too. The order is therefore held to what
the baseline's own had: no sample twice in an epoch, and another order in each epoch.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from harness.causes import Cause
from harness.causes import scripts as causes
from harness.checkers.base import Checker, Compared, Doubt, Need, Note, NotJudged, Result
from harness.checkers.handed_over import fault_in_the_order
from harness.events.recording import Recording
from harness.events.records import Batch
from harness.events.sample_readers import in_turns
from harness.events.steps import Step
from harness.judge.tensors import holds

T = TypeVar("T")
# By the kind of tensor that a baseline was given, what the verdict calls it.
_GIVEN = {
    "batch": "DataLoader's batches",
    "tensor": "model's inputs and targets",
    "early noise": "random numbers",
    "noise": "random numbers",
}


class Swap(NamedTuple):
    """A batch of the baseline's, and the command's indices that take the place of its own."""

    rank: int
    batch: Batch
    indices: list[int]


class Share(NamedTuple):
    """Which of a step's samples a baseline is to be given."""

    rank: int | None = None  # only those of this data-parallel rank
    micro_batch: int | None = None  # and only this one of its micro-batches
    may_resize: bool = False  # although the baseline itself reads another number of them

    def of(self, rank: int, micro_batches: Sequence[T]) -> Sequence[T]:
        if self.rank not in (None, rank):
            return []
        if self.micro_batch is None:
            return micro_batches
        return micro_batches[self.micro_batch : self.micro_batch + 1]


EVERYTHING = Share()


def sizes_for(total: int, usual: Sequence[int], share: Share) -> list[int]:
    """How many samples each of the baseline's batches gets. Empty if they cannot be dealt out."""
    if total == sum(usual):
        return list(usual)
    if not share.may_resize or not 0 < len(usual) <= total:
        return []
    size, rest = divmod(total, len(usual))
    return [size + 1] * rest + [size] * (len(usual) - rest)


def swaps_between(step: Step, other: Step, share: Share = EVERYTHING) -> list[Swap]:
    """Empty unless both drew as many indices from a DataLoader, or the share may be resized."""
    theirs = [drawn for drawn in batches_of(other, key=_indices) if drawn[1].indices]
    usual = [len(_indices(batch)) for _, batch in theirs]
    keys = (_indices,) if share.may_resize else (None, _indices)
    for key, cleared_too in itertools.product(keys, (False, True)):
        batches = batches_of(step, key, share, cleared_too)
        ours = [index for _, batch in batches for index in _indices(batch)]
        if sizes := sizes_for(len(ours), usual, share):
            unused = iter(ours)
            return [
                Swap(rank, batch, list(itertools.islice(unused, size)))
                for (rank, batch), size in zip(theirs, sizes, strict=True)
            ]
    return []


def swaps_by_step(run: Recording, baseline: Recording) -> dict[int, list[Swap]]:
    pairs = zip(run.steps, baseline.steps, strict=False)
    return {step.number: swaps for step, other in pairs if (swaps := swaps_between(step, other))}


def indices_to_draw(
    swaps_of: Mapping[int, Sequence[Swap]], baseline: Recording
) -> dict[int, dict[int, list[int]]]:
    """By the baseline's rank and the number of a batch, the indices that take its own's place."""
    return for_all_that_draw(swaps_of, baseline, key=_indices)


def for_all_that_draw(
    chosen: Mapping[int, Sequence[tuple[int, Batch, T]]],
    baseline: Recording,
    key: Callable[[Batch], Hashable],
) -> dict[int, dict[int, T]]:
    """What was chosen for a rank's batch in a step, by rank and by the number of the batch.

    Under model parallelism several ranks draw one batch, some of them only for its labels, and a
    rank may draw it once for each of its chunks. All of them must be given the same.
    """
    found: dict[int, dict[int, T]] = collections.defaultdict(dict)
    # By rank and by key, the numbers of the batches that wait for their step.
    waiting: dict[tuple[int, Hashable], list[int]] = collections.defaultdict(list)
    for step in baseline.steps:
        of_step = chosen.get(step.number, ())
        for rank, batch, value in of_step:
            found[rank][batch.number] = value
        if len(step.ranks) == 1:
            continue
        for rank, began in step.began.items():
            for batch in began.batches:
                waiting[rank, key(batch)].append(batch.number)
        for (_, batch, value), rank in itertools.product(of_step, step.ranks):
            for number in waiting.pop((rank, key(batch)), ()):
                found[rank].setdefault(number, value)
    return dict(found)


def commands_indices(swaps: Sequence[Swap]) -> list[int]:
    return sorted(index for swap in swaps for index in swap.indices)


def baselines_indices(swaps: Sequence[Swap]) -> list[int]:
    return sorted(index for swap in swaps for index in swap.batch.indices or ())


def _indices(batch: Batch) -> tuple[int, ...]:
    return tuple(batch.indices or ())


def batches_of(
    step: Step,
    key: Callable[[Batch], Hashable] | None,
    share: Share = EVERYTHING,
    cleared_too: bool = False,
) -> list[tuple[int, Batch]]:
    """Of ranks whose batches have the same keys only the first counts, as they share the work."""
    by_rank: dict[int, list[Batch]] = {}
    drawn = []
    for rank in step.data_ranks:
        passes = share.of(rank, step.micro_batches(rank, cleared_too))
        batches = [forward.batch for forward in passes if forward.batch]
        keys = list(map(key, batches)) if key else None
        if batches and (keys is None or keys not in drawn):
            by_rank[step.readers(rank)[0]] = batches
            drawn.append(keys)
    return in_turns(by_rank)


_Epoch = dict[int, list[Swap]]  # by the number of each step that has batches in it


class SampleOrder(Checker):
    subject = "the order of the samples"
    events = (Step,)
    needs = (Need.RECORDING, Need.BASELINE)

    def finish(self) -> Iterator[Result]:
        baseline = self.context.baseline
        kinds = baseline.run.handed_over.kinds
        if given := ", and the ".join(dict.fromkeys(_GIVEN[k] for k in _GIVEN if k in kinds)):
            yield Note(f"handed from the command to the baseline: the {given}")
            yield NotJudged(f"what makes the {given}", "as those were handed over")
        elif baseline.unordered_run:
            yield Note("the baseline's DataLoader was given the command's order of samples")
        if baseline.unordered_run:
            yield from self._judge_order(baseline.unordered_run)
        yield from self._judge_length()

    def _judge_order(self, unordered: Recording) -> Iterator[Result]:
        run = self.context.run
        epochs = _epochs(swaps_by_step(run, unordered))
        for epoch in epochs:
            yield from self._judge_repeats_within(epoch)
        for earlier, later in itertools.pairwise(epochs):
            yield from self._judge_repeated_order(earlier, later)
        if epochs:
            return
        yield NotJudged("which samples are read", "apart from repeats")
        if fault := fault_in_the_order(run, unordered, self.context.baseline.run):
            step, cause = fault
            if cause:
                yield _failure(step, cause)
            else:
                yield Doubt(
                    f"after its resume at step {step.number} the command reads samples again, and "
                    "the baseline has not read enough to show whether the data had ended: give "
                    "one that reads as many in a step"
                )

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
