"""Decides which rows of the command's batches go to which of the baseline's.

Both commands read a step's samples in turns: the first micro-batch of each replica, then the
second, and so on. The command's rows are laid out in that order, and cut where the baseline's
micro-batches end. If the baseline has the samples already and lacks only their noise, its order may
be another, so each of its rows is paired with the command's by its values.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace

from harness.checkers.sample_order import (
    EVERYTHING,
    Share,
    batches_of,
    for_all_that_draw,
    sizes_for,
)
from harness.events.recording import Recording
from harness.events.records import Batch, Kept, Samples, StepBegan
from harness.events.sample_readers import in_turns
from harness.events.samples import pair_rows, same_rows
from harness.events.steps import Step
from harness.events.tensors import Keep, TensorStore
from harness.scripts.given_samples import Piece, Portion


class _MicroBatch(NamedTuple):
    number: int  # in its step
    ranks: list[int]  # all that work on it
    samples: Samples


class _Source(NamedTuple):
    """A batch or a micro-batch of the command's."""

    kept: list[Kept]
    shape: tuple[int, ...]  # of its largest tensor
    is_guessed: bool = False


class Dealer:
    def __init__(self, events: Iterable[StepBegan], store: TensorStore) -> None:
        """Of the further run of the command, which has kept its samples and noise."""
        self._store = store
        # By launch, by rank and by the number of a batch. Each launch numbers them from 0.
        self._batches: dict[tuple[int, int, int], list[Kept]] = collections.defaultdict(list)
        # By step, by rank and by the number of a micro-batch.
        self._others: dict[tuple[int, int, int], list[Kept]] = collections.defaultdict(list)
        self._launches: dict[int, int] = {}  # by step, the first step of its launch
        launch = 1
        for began in sorted(events, key=lambda began: began.step):
            if began.process.is_new_launch:
                launch = began.process.first_step
            self._launches[began.step] = launch
            for kept in began.kept:
                if kept.kind == "batch":
                    self._batches[launch, began.rank, kept.number].append(kept)
                else:
                    self._others[began.step, began.rank, kept.number].append(kept)

    def has_kept(self, kind: str) -> bool:
        lists = (*self._batches.values(), *self._others.values())
        return any(kept.kind == kind for of_one in lists for kept in of_one)

    def batches(
        self, steps: Sequence[Step], baseline: Recording, share: Share
    ) -> dict[int, dict[int, Portion]]:
        """By the baseline's rank, and by the number of its DataLoader's batch."""
        chosen = {}
        for step, other in zip(steps, baseline.steps, strict=False):
            launch = self._launches.get(step.first.step, 0)
            theirs = batches_of(other, key=_digest)
            for key in (_digest, None):
                sources = [
                    _Source(self._batches[launch, rank, batch.number], batch.shape)
                    for rank, batch in batches_of(step, key=key, share=share)
                ]
                shapes = [batch.shape for _, batch in theirs]
                if portions := self._deal(sources, shapes, share):
                    pairs = zip(theirs, portions, strict=True)
                    chosen[other.number] = [(*drawn, portion) for drawn, portion in pairs]
                    break
        return for_all_that_draw(chosen, baseline, key=_digest)

    def micro_batches(
        self, steps: Sequence[Step], baseline: Recording, share: Share, by_values: bool
    ) -> dict[int, dict[int, dict[int, Portion]]]:
        """By the baseline's rank, by step, and by the number of its micro-batch."""
        table: dict[int, dict[int, dict[int, Portion]]] = {rank: {} for rank in _ranks(baseline)}
        for step, other in zip(steps, baseline.steps, strict=False):
            ours, theirs = micro_batches_of(step, share), micro_batches_of(other)
            sources = [self._source(step, micro_batch) for micro_batch in ours]
            if by_values:
                portions = _pair(sources, ours, theirs)
            else:
                portions = self._deal(sources, [their.samples.shape for their in theirs], share)
            for micro_batch, portion in zip(theirs, portions, strict=False):
                if _has_stages_or_parts(other, micro_batch):
                    portion = replace(portion, is_guessed=True)
                for rank in micro_batch.ranks:
                    table[rank].setdefault(other.number, {})[micro_batch.number] = portion
        return table

    def _source(self, step: Step, micro_batch: _MicroBatch) -> _Source:
        """What the ranks of one replica have kept. Labels may be on its last stage alone."""
        readers = step.readers(micro_batch.ranks[0])
        parts = []
        for reader in readers:
            context = step.topology.place(reader).context
            ranks = [
                rank
                for rank in micro_batch.ranks
                if len(readers) == 1 or step.topology.place(rank).context == context
            ]
            found: dict[tuple[str, str], Kept] = {}
            ambiguous = set()
            for rank in dict.fromkeys([reader, *ranks]):
                for kept in self._others[step.first.step, rank, micro_batch.number]:
                    first = found.setdefault((kept.kind, kept.place), kept)
                    if kept.kind == "noise" and kept.part.digest != first.part.digest:
                        ambiguous.add((kept.kind, kept.place))
            usable = [kept for key, kept in found.items() if key not in ambiguous]
            parts.append(_Source(usable, micro_batch.samples.shape))
        source = _joined_parts(parts, self._store)
        return source._replace(
            shape=micro_batch.samples.shape, is_guessed=_has_stages_or_parts(step, micro_batch)
        )

    def _deal(
        self, sources: list[_Source], shapes: Sequence[tuple[int, ...]], share: Share
    ) -> list[Portion]:
        """One portion for each of the baseline's shapes, or none if the rows do not add up."""
        if not sources or not shapes or not all(shapes) or not all(s.shape for s in sources):
            return []
        counts = [shape[0] for shape in shapes]
        parts, rest = divmod(sum(source.shape[0] for source in sources), sum(counts))
        is_cut = math.prod(shapes[0][1:]) == parts * math.prod(sources[0].shape[1:])
        if parts > 1 and rest == 0 and is_cut and len(sources) % parts == 0:
            # Hand-written context parallelism, or batches that have their time first.
            sources = _with_the_same_draws_together(sources)
            sources = [
                _joined_parts(sources[start : start + parts], self._store)
                for start in range(0, len(sources), parts)
            ]
        rows = [(index, row) for index, s in enumerate(sources) for row in range(s.shape[0])]
        unused = iter(rows)
        return [
            _portion(sources, list(itertools.islice(unused, size)), count)
            for size, count in zip(sizes_for(len(rows), counts, share), counts, strict=False)
        ]


def _ranks(run: Recording) -> set[int]:
    return {rank for step in run.steps for rank in step.ranks}


def _digest(batch: Batch) -> str:
    return batch.digest


def micro_batches_of(step: Step, share: Share = EVERYTHING) -> list[_MicroBatch]:
    """Ranks that read the same count as one replica, whether or not their groups are known."""
    topology = step.topology
    replicas: dict[tuple[int, ...], list[int]] = {}
    by_rank: dict[int, list[_MicroBatch]] = {}
    for first in step.data_ranks:
        firsts: dict[int, Samples] = {}  # a second model reads the micro-batch's samples again
        for forward in share.of(first, step.micro_batches(first)):
            assert forward.samples is not None
            firsts.setdefault(forward.micro_batch, forward.samples)
        checksums = tuple(samples.checksum for samples in firsts.values())
        if checksums not in replicas:
            ranks = replicas[checksums] = []
            by_rank[first] = [_MicroBatch(n, ranks, samples) for n, samples in firsts.items()]
        data = topology.place(first).data
        replicas[checksums] += [rank for rank in step.ranks if topology.place(rank).data == data]
    # Ranks without samples are a hand-written pipeline's later stages.
    if len(replicas) == 2 and () in replicas and share.rank is None:
        later_stages = replicas.pop(())
        next(iter(replicas.values())).extend(later_stages)
    return [micro_batch for _, micro_batch in in_turns(by_rank)]


def _has_stages_or_parts(step: Step, micro_batch: _MicroBatch) -> bool:
    ranks = micro_batch.ranks
    is_declared = any(step.topology.groups[rank].pipeline for rank in ranks)
    return is_declared or any(len(step.readers(rank)) != 1 for rank in ranks)


def _with_the_same_draws_together(sources: list[_Source]) -> list[_Source]:
    """The ranks that share sequences have drawn the same numbers to pick them, if any."""
    groups = collections.defaultdict(list)
    for source in sources:
        draws = tuple(kept.part.digest for kept in source.kept if kept.kind == "early noise")
        groups[draws].append(source)
    return [source for group in groups.values() for source in group]


def _joined_parts(parts: Sequence[_Source], store: TensorStore) -> _Source:
    """Sets parts of sequences side by side. That they were cut in one piece each is a guess."""
    if len(parts) == 1:
        return parts[0]
    rows, *others = parts[0].shape
    by_place = collections.defaultdict(list)
    for kept in (kept for part in parts for kept in part.kept):
        by_place[kept.kind, kept.place].append(kept)

    def joined() -> Iterator[Kept]:
        for first, *rest in (found for found in by_place.values() if len(found) == len(parts)):
            if first.kind == "early noise" and all(kept.part == first.part for kept in rest):
                yield first
            elif all(kept.part.region == first.part.region for kept in rest):
                values = [store.whole([kept.part]) for kept in (first, *rest)]
                if values[0].ndim:
                    whole = _side_by_side(values, rows)
                    yield replace(first, part=store.add(whole, Keep.VALUES))

    return _Source(list(joined()), (rows, len(parts) * math.prod(others)), is_guessed=True)


def _side_by_side(values: list[torch.Tensor], rows: int) -> torch.Tensor:
    first = values[0]
    if len(first) % rows:  # it has a row for each sample of a batch with its time first
        return torch.cat(values)
    if len(first) > rows:
        return torch.cat([part.unflatten(0, (rows, -1)) for part in values], dim=1).flatten(0, 1)
    return torch.cat(values, dim=1) if first.ndim > 1 else first


def _pair(
    sources: Sequence[_Source], ours: Sequence[_MicroBatch], theirs: Sequence[_MicroBatch]
) -> list[Portion]:
    rows = [(index, row) for index, s in enumerate(sources) for row in range(s.shape[0])]
    pairs = pair_rows(same_rows(_samples(theirs), _samples(ours)))
    counts = [micro_batch.samples.shape[0] for micro_batch in theirs]
    if not len(pairs) == len(rows) == sum(counts):
        return []
    in_their_order = (rows[pairs[number]] for number in range(len(rows)))
    return [
        _portion(sources, list(itertools.islice(in_their_order, count)), count) for count in counts
    ]


def _samples(micro_batches: Sequence[_MicroBatch]) -> list[Samples]:
    return [micro_batch.samples for micro_batch in micro_batches]


def _portion(sources: Sequence[_Source], rows: Sequence[tuple[int, int]], count: int) -> Portion:
    """Each row is given by the index of its source, and its own in that."""
    pieces = [
        Piece(sources[index].kept, sources[index].shape[0], [row for _, row in run])
        for index, run in itertools.groupby(rows, key=lambda row: row[0])
    ]
    return Portion(pieces, count, is_guessed=any(sources[index].is_guessed for index, _ in rows))


def has_the_samples(step: Step, other: Step, share: Share, in_order: bool) -> bool:
    """Whether the baseline's step has read this share of the command's samples."""
    if share.rank is None and not in_order:
        return step.match(other).is_same
    ours, theirs = _samples(micro_batches_of(step, share)), _samples(micro_batches_of(other))
    candidates = same_rows(ours, theirs)
    count = sum(len(samples.digests) for samples in theirs)
    if in_order:
        are_same = all(number in found for number, found in enumerate(candidates))
    else:
        are_same = len(pair_rows(candidates)) == count
    if 0 < count == len(candidates):
        return are_same
    return share.rank is None and step.match(other).is_same
