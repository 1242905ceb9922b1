"""What a derived baseline gets wrong about epochs, or shares with the command.

One process takes the whole batch in one pass, so what is left at the end of an epoch may fall into
other steps than on the ranks. And it runs the script's own sampler, so if `set_epoch` is missing,
its epochs have one order too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.causes import scripts as causes
from harness.checkers.base import Compared, Doubt, NotJudged, Result
from harness.events.recording import Recording
from harness.events.records import Batch
from harness.events.steps import Step
from harness.judge.tensors import holds


class _End(NamedTuple):
    """Of the first epoch."""

    step: int
    is_inside_the_step: bool  # further passes follow, from the next epoch
    samples: int  # that all ranks have read by then


def with_any_remainder(
    results: Sequence[Result], run: Recording, one_process: Recording
) -> Iterator[Result]:
    """Takes back the findings on samples that follow from where the first epoch ends."""
    first = _first_step_out_of_line(run, one_process)
    why = "as an epoch's last samples fall into other steps in one process"
    for result in results:
        if first is None or not _is_a_finding_on_samples(result, since=first):
            yield result
        elif any(step.resumes for step in run.steps[first - 1 :]):
            yield Doubt(
                f"the samples after the resume cannot be judged, {why}: give --baseline with the "
                "command's accumulation, or resume within the first epoch"
            )
        elif isinstance(result, Compared):
            yield NotJudged("the gradient", why, result.moment.step)


def _is_a_finding_on_samples(result: Result, since: int) -> bool:
    if not isinstance(result, Compared) or result.figure.passes:
        return False
    cause = result.figure.cause
    is_the_length = cause and (cause.is_a(causes.ends_early) or cause.is_a(causes.ends_late))
    return result.figure.quantity == "samples" and result.moment.step >= since and not is_the_length


def _first_step_out_of_line(run: Recording, one_process: Recording) -> int | None:
    has_indices = any(batch.indices for batch in _batches(run.steps[0]))
    end_of = _end_of_the_loader if has_indices else _end_before_the_first_rows_return
    ours, theirs = end_of(run), end_of(one_process)
    if ours is None or theirs is None or ours == theirs:
        return None
    if ours.step == theirs.step and not (ours.is_inside_the_step or theirs.is_inside_the_step):
        return None  # a sampler has only padded the last step
    first, last = run.steps[0], run.steps[ours.step - 1]
    if abs(ours.samples - theirs.samples) >= sum(len(rows.digests) for rows in first.samples()):
        return None  # one of them leaves out more than a remainder
    if len(_batches(last)) > len(_batches(first)):
        return None  # the remainder's gradient leaks into the next step
    return min(end.step if end.is_inside_the_step else end.step + 1 for end in (ours, theirs))


def _end_of_the_loader(run: Recording) -> _End | None:
    samples = 0
    for step in run.steps:
        batches = _batches(step, cleared_too=True)
        for count, batch in enumerate(batches, start=1):
            samples += len(batch.indices or ()) * len(step.data_ranks)
            if batch.ends_epoch:
                return _End(step.number, count < len(batches), samples)
    return None


def _end_before_the_first_rows_return(run: Recording) -> _End | None:
    """A hand-written loader starts again once the next batch would not fit, on each rank."""
    first_rows: dict[int, tuple[int, ...]] = {}  # by rank
    samples = 0
    for step in run.steps:
        passes = [(rank, p.samples) for rank, p in step.all_micro_batches() if p.samples]
        for index, (rank, read) in enumerate(passes):
            rows = tuple(read.row_checksums[:2])
            if step.number > 1 and first_rows.get(rank) == rows:
                return _End(step.number if index else step.number - 1, index > 0, samples)
            first_rows.setdefault(rank, rows)
            samples += len(read.digests)
    return None


def missing_set_epoch(run: Recording) -> Iterator[Result]:
    """A finding if a sampler that shuffles by its epoch starts again with the same one."""
    first = _batches(run.steps[0])
    if not first or first[0].sampler_epoch is None or not first[0].never_repeats:
        return
    indices = [index for batch in first for index in batch.indices or ()]
    # The order does not matter if one step reads all samples.
    if indices == sorted(indices) or any(batch.ends_epoch for batch in first):
        return
    for step in run.steps[1:]:
        if step.resumes:
            return
        for batch in _batches(step):
            is_set = batch.sampler_epoch != first[0].sampler_epoch
            if batch.epoch != first[0].epoch and batch.indices == first[0].indices and not is_set:
                cause = causes.step_read_again(1, causes.no_set_epoch())
                yield Compared(step.moment, holds("samples", "", False, cause), step.data_ranks)
                return


def _batches(step: Step, cleared_too: bool = False) -> list[Batch]:
    """Of the first replica. Several passes may read one batch."""
    passes = step.micro_batches(step.data_ranks[0], cleared_too)
    batches = [forward.batch for forward in passes if forward.batch]
    return list({batch.number: batch for batch in batches}.values())
