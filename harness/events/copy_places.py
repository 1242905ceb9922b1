"""Finds by their values where in the model's parameters an optimizer's copies belong.

After each step the model's weights are the copies, rounded to the model's dtype. So each element
gets a key, from its rounded values after a few steps, and a copy is read from its start as a series
of runs of some parameter's keys. A run begins at the start of a parameter, or where an earlier
rank's run ended. That covers whole copies, a shard of each parameter, flat buffers in any order of
the parameters, their shards and buckets, and padding anywhere.

Several parameters may fit, as the gains of norms do that are all still 1 in 16 bits. The model's
order then decides, and the run is marked as a guess.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

SHORTEST_RUN = 8  # that may end in the middle of both its parameter and its copy
FIRST_LOOK = 256  # elements, after which most runs that do not fit have been dropped
PROBE = 4  # elements, by which a run is sought after a stretch that fits nothing
MOST_TRIES = 2000  # at such places, in one copy


class Run(NamedTuple):
    """`length` elements of a flattened parameter from `start` on, and their place in a copy."""

    name: str
    start: int
    length: int
    offset: int
    is_guessed: bool = False


class Values(NamedTuple):
    """A flat tensor, at the same few moments as the others that it is compared with."""

    moments: Sequence[Tensor]
    group: int = 0  # of a copy: its parameter group


class Placed(NamedTuple):
    runs: list[Run]
    is_complete: bool  # all the rest is padding


def _keys(moments: Sequence[Tensor], dtype: torch.dtype) -> numpy.ndarray:
    """An element that is always zero has the key zero."""
    keys = numpy.zeros(len(moments[0]), dtype=numpy.uint32)
    for values in moments:
        bits = (values.to(dtype).float() + 0.0).numpy().view(numpy.uint32)
        keys = keys * numpy.uint32(0x9E3779B1) + (bits ^ (bits >> 16))
    return keys


class CopyPlacer:
    """For one launch. It must be given the ranks in their order."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        # By a parameter's name and size: where a run may begin, and how many have begun there.
        self._starts: dict[tuple[str, int], Counter[int]] = defaultdict(lambda: Counter({0: 0}))

    def place(
        self, copies: Mapping[str, Values], weights: Mapping[str, Values]
    ) -> dict[str, Placed]:
        """One rank's copies, in their optimizer's order, among its weights, in the model's."""
        search = _Search(weights, self._starts, self._world_size)
        return {name: search.place(copy) for name, copy in copies.items()}


class _Search:
    def __init__(
        self,
        weights: Mapping[str, Values],
        starts: Mapping[tuple[str, int], Counter[int]],
        world_size: int,
    ) -> None:
        self._dtypes = {name: values.moments[0].dtype for name, values in weights.items()}
        # A rank has at most one run of a parameter, so those that are found are taken out.
        self._unplaced = {n: _keys(v.moments, self._dtypes[n]) for n, v in weights.items()}
        self._starts = {name: starts[name, len(keys)] for name, keys in self._unplaced.items()}
        self._world_size = world_size
        # What the runs so far suggest for the next.
        self._index = {name: index for index, name in enumerate(weights)}
        self._group = -1
        self._last_index: int | None = None
        self._forward_votes = 0  # against the reverse of the model's order
        self._joins_shards = False  # a copy holds this rank's shard of one parameter after another

    def place(self, copy: Values) -> Placed:
        if copy.group != self._group:
            self._group, self._last_index = copy.group, None
        self._copy = {dtype: _keys(copy.moments, dtype) for dtype in set(self._dtypes.values())}
        is_used = _keys(copy.moments, torch.float32) != 0
        size = len(is_used)
        self._padding_from = size - int(is_used[::-1].argmax()) if is_used.any() else 0
        runs, position, tries = [], 0, 0
        hits: numpy.ndarray | None = None
        while position < size and tries < MOST_TRIES:
            run = self._best_run(position)
            if not run and position >= self._padding_from:
                break
            if not run and not is_used[position]:
                run = self._best_run(position + int(is_used[position:].argmax()))
            if run:
                runs.append(run)
                self._take(run)
                position = run.offset + run.length
                is_used[run.offset : position] = False
                continue
            if hits is None:
                hits = self._where_runs_may_begin(size)
            later = hits[hits.searchsorted(position, side="right") :]
            position, tries = (int(later[0]) if len(later) else size), tries + 1
        return Placed(runs, is_complete=not is_used.any())

    def _candidates(self) -> Iterator[tuple[str, int, numpy.ndarray, numpy.ndarray]]:
        """Each with the parameter's keys from that start on, and the copy's in the same dtype."""
        for name, keys in self._unplaced.items():
            for start in self._starts[name]:
                yield name, start, keys[start:], self._copy[self._dtypes[name]]

    def _best_run(self, offset: int) -> Run | None:
        plain: list[Run] = []
        varied: list[Run] = []
        for name, start, keys, copy in self._candidates():
            if keys[0] != copy[offset]:
                continue
            length = _common_length(keys, copy[offset:])
            shard = math.ceil((start + len(keys)) / self._world_size)
            is_varied = len(numpy.unique(keys[: min(length, FIRST_LOOK)])) > 2
            if self._joins_shards and not is_varied:
                length = min(length, shard)
            reaches_an_end = length == len(keys) or offset + length >= self._padding_from
            is_a_shard = length == shard and start % shard == 0 and (length > 1 or is_varied)
            if not is_varied and self._is_only_padding(Run(name, start, length, offset)):
                continue
            if reaches_an_end or is_a_shard or (is_varied and length >= SHORTEST_RUN):
                (varied if is_varied else plain).append(Run(name, start, length, offset))
        longest = max((run.length for run in varied), default=0)
        fitting = [run for run in varied if run.length == longest] or plain
        if not fitting:
            return None
        return min(fitting, key=self._unlikeliness)._replace(is_guessed=len(fitting) > 1)

    def _is_only_padding(self, run: Run) -> bool:
        """Zeros are a shard only of a parameter that is all zeros, and as other ranks cut it."""
        keys, starts = self._unplaced[run.name][run.start :], self._starts[run.name]
        if run.length == len(keys) or keys[: run.length].any():
            return False
        evens_out_ranks = run.offset > 0 and run.length < self._world_size
        is_cut_otherwise = starts[run.start] > 0 and run.start + run.length not in starts
        return bool(keys.any()) or evens_out_ranks or is_cut_otherwise

    def _unlikeliness(self, run: Run) -> tuple[int, int]:
        """A part that other ranks have comes last. Otherwise the next in the model comes first."""
        index, last = self._index[run.name], self._last_index
        if self._forward_votes >= 0:
            distance = index - (-1 if last is None else last)
        else:
            distance = (len(self._index) if last is None else last) - index
        return self._starts[run.name][run.start], distance % (len(self._index) + 1)

    def _take(self, run: Run) -> None:
        size, end = len(self._unplaced.pop(run.name)), run.start + run.length
        starts, index = self._starts[run.name], self._index[run.name]
        starts[run.start] += 1
        if end < size:
            starts[end] += 0
        if not run.is_guessed:
            if self._last_index is not None:
                self._forward_votes += 1 if index > self._last_index else -1
            elif index == len(self._index) - 1 and run.start == 0:
                self._forward_votes -= 1
            begins_inside = run.start > 0 and run.offset > 0
            ends_inside = end < size and run.offset + run.length < self._padding_from
            self._joins_shards |= begins_inside or ends_inside
        self._last_index = index

    def _where_runs_may_begin(self, size: int) -> numpy.ndarray:
        hits = [numpy.empty(0, dtype=numpy.int64)]
        for _, _, keys, copy in self._candidates():
            found = numpy.flatnonzero(copy == keys[0])
            for step in range(1, min(PROBE, len(keys))):
                found = found[found + step < size]
                found = found[copy[found + step] == keys[step]]
            hits.append(found)
        return numpy.unique(numpy.concatenate(hits))


def _common_length(first: numpy.ndarray, second: numpy.ndarray) -> int:
    most = min(len(first), len(second))
    for length in (min(FIRST_LOOK, most), most):
        differs = first[:length] != second[:length]
        if differs.any():
            return int(differs.argmax())
    return most
