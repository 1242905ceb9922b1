"""Tells which ranks read a step's samples, and puts their passes together.

Under plain data parallelism each rank reads samples of its own. Under model parallelism several
ranks make one replica of the model, and only some of their passes show its samples:

- A pipeline's later stages get activations. Tokens, labels or masks may come with those, but the
  samples are what the first chunk of the first stage reads.
- Tensor-parallel ranks read the same, so one of them counts.
- Context-parallel ranks each read a part of every sequence, and those parts are joined. Some
  libraries give each of them the whole sequence, and cut it inside the model.

A script may also do these things by hand, so that no groups tell of them. When two runs are
matched, the ways in which their ranks may have shared samples are therefore tried in turn.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from harness.events.records import ForwardPass, Samples
from harness.events.samples import Match, joined, match_samples
from harness.topology import Topology

T = TypeVar("T")


def in_turns(by_rank: Mapping[int, Sequence[T]]) -> list[tuple[int, T]]:
    """The first item of each rank, then the second of each, and so on."""
    longest = max(map(len, by_rank.values()), default=0)
    return [
        (rank, items[index])
        for index in range(longest)
        for rank, items in by_rank.items()
        if index < len(items)
    ]


class SampleReaders:
    def __init__(self, passes: Mapping[int, Sequence[ForwardPass]], topology: Topology) -> None:
        self._topology = topology
        self._passes = _first_stages(passes, topology)
        # By a replica's index on the data axis, its ranks that read anything that no other does.
        self._distinct: dict[int, list[int]] = {}
        ranks_with_loaders_first = sorted(self._passes, key=lambda rank: not self._has_loader(rank))
        for rank in ranks_with_loaders_first:
            ranks = self._distinct.setdefault(topology.place(rank).data, [])
            if all(self._checksums(rank) != self._checksums(other) for other in ranks):
                ranks.append(rank)

    def _has_loader(self, rank: int) -> bool:
        return any(forward.batch for forward in self._passes[rank])

    def _checksums(self, rank: int) -> list[int]:
        return [forward.samples.checksum for forward in self._passes[rank] if forward.samples]

    def of(self, rank: int) -> list[int]:
        """One rank, or under context parallelism one for each part of the sequences."""
        ranks = self._distinct.get(self._topology.place(rank).data, [])
        if not ranks:
            return []
        context = self._topology.groups[ranks[0]].context
        return [part for part in context if part in ranks] or ranks[:1]

    def micro_batches(self, readers: Sequence[int], cleared_too: bool) -> list[ForwardPass]:
        """Of ranks that each read a part of the same sequences."""
        micro_batches = []
        for parts in zip(*(self._passes[rank] for rank in readers), strict=False):
            if cleared_too or not parts[0].is_cleared:
                samples = joined([part.samples for part in parts if part.samples])
                micro_batches.append(replace(parts[0], samples=samples))
        return micro_batches

    def match(self, other: "SampleReaders", cleared_too: bool) -> Match:
        """`cleared_too` applies to this side. Of ways that fit equally well, the first counts."""
        ours = (self._samples(way, cleared_too) for way in self._ways_to_share())
        theirs = (other._samples(way, cleared_too=False) for way in other._ways_to_share())
        best = match_samples(our_first := next(ours), their_first := next(theirs))
        if best.is_same:
            return best
        for pair in itertools.product([our_first, *ours], [their_first, *theirs]):
            match = match_samples(*pair)
            if match.is_same:
                return match
            if match.shared > best.shared:
                best = match
        return best

    def _samples(self, replicas: Sequence[Sequence[int]], cleared_too: bool) -> list[Samples]:
        passes = {ranks[0]: self.micro_batches(ranks, cleared_too) for ranks in replicas}
        return [forward.samples for _, forward in in_turns(passes) if forward.samples]

    def _ways_to_share(self) -> Iterator[list[list[int]]]:
        """Each way lists the replicas, and for each the ranks whose parts are to be joined."""
        declared = [ranks for rank in self._topology.data_ranks if (ranks := self.of(rank))]
        yield declared
        # Hand-written tensor parallelism reads everything several times. And a library's may give
        # its ranks parts of the input, as sequence parallelism does.
        by_checksums = {tuple(self._checksums(rank)): rank for rank in reversed(self._passes)}
        ranks = sorted(by_checksums.values())
        if [[rank] for rank in ranks] != declared:
            yield [[rank] for rank in ranks]
        # Hand-written context parallelism, on the inner or the outer axis of a mesh.
        for size in range(2, len(ranks) + 1):
            count, rest = divmod(len(ranks), size)
            if rest == 0:
                yield [ranks[index * size : (index + 1) * size] for index in range(count)]
            if rest == 0 and count > 1:
                yield [ranks[index::count] for index in range(count)]


def _first_stages(
    passes: Mapping[int, Sequence[ForwardPass]], topology: Topology
) -> dict[int, list[ForwardPass]]:
    """The passes that read samples, of the ranks that have any.

    An input that needs a gradient is no sign of a pipeline by itself, as a gradient penalty has one
    too. But then it has one on all ranks.
    """
    with_samples = {
        rank: found
        for rank, of_rank in passes.items()
        if (found := [forward for forward in of_rank if forward.samples])
    }
    kinds = {found[0].takes_activations for found in with_samples.values()}
    if any(groups.pipeline for groups in topology.groups.values()):
        first = [rank for rank in with_samples if topology.place(rank).pipeline == 0]
    elif len(kinds) > 1:
        first = [rank for rank, found in with_samples.items() if not found[0].takes_activations]
    else:
        return with_samples
    # A rank's later chunks get activations again.
    return {
        rank: [
            forward
            for forward in with_samples[rank]
            if forward.takes_activations == with_samples[rank][0].takes_activations
        ]
        for rank in first
    }
