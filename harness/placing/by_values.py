"""Finds a command's tensors in the baseline's by their initial weights.

A shard of a matrix keeps either its rows or its columns whole. So each row and each column of the
baseline's tensors is hashed, and those of a shard are looked up. That finds them in any order and
in any tensor, so it covers fused, interleaved, transposed and stacked weights, and what is found
nowhere is padding. A *line* is such a row or column: the elements along one axis.

Single values would collide in a large model, and in 16 bits. Whole lines do not.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness.events.tensors import TensorStore
from harness.placing.held import Held
from harness.placing.pieces import Piece, Pieces, piece_of, positions_in

SHORTEST_LINE = 4
ELEMENTS_AT_A_TIME = 2**20
MOST_STARTS = 256  # places that are tried for a block, of those that have its first value
_NOT_FOUND = -1


class Lines:
    """The hashes of all lines of the baseline's tensors. Lines are numbered through all of them."""

    def __init__(self, baseline: Sequence[Held], dtype: torch.dtype, store: TensorStore) -> None:
        """Values are compared in `dtype`, as either side may have rounded its weights to it."""
        self._dtype, self._store = dtype, store
        self._axes = [(held, axis) for held in baseline for axis in _axes_of(held)]
        hashes = [self._hashes_of(held.values(), axis) for held, axis in self._axes]
        self._hashes = torch.cat([*hashes, torch.zeros(1, dtype=torch.int64)])
        self._starts = torch.tensor([0, *map(len, hashes)]).cumsum(0)
        self._sorted, self._numbers = self._hashes.sort()

    def find(self, held: Held) -> Pieces:
        """Empty if it is not there, or if the baseline has it twice, as with cloned layers."""
        best_axis, best, most = 0, torch.zeros(0), 0
        for axis in _axes_of(held):
            numbers = self._look_up(self._hashes_of(held.values(), axis))
            found = int((numbers != _NOT_FOUND).sum()) * held.shape[axis]
            if found > most:
                best_axis, best, most = axis, numbers, found
            if found == held.size:
                break
        return tuple(self._pieces(held, best_axis, best)) if most else ()

    def _hashes_of(self, values: Tensor, axis: int) -> Tensor:
        lines = _lines_of(values, axis)
        length = lines.shape[1]
        hashes = [
            (rows.to(self._dtype).contiguous().view(torch.int16) * _multipliers(length)).sum(1)
            for rows in lines.split(max(ELEMENTS_AT_A_TIME // length, 1))
        ]
        return torch.cat(hashes) + length

    def _look_up(self, hashes: Tensor) -> Tensor:
        first = torch.searchsorted(self._sorted, hashes)
        matches = torch.searchsorted(self._sorted, hashes, right=True) - first
        numbers = self._numbers[first.clamp(max=len(self._sorted) - 1)]
        numbers[matches != 1] = _NOT_FOUND
        # A line that occurs twice, such as a row of zeros, goes on from its neighbour.
        repeated = (matches > 1).nonzero().flatten().tolist() if (matches == 1).any() else []
        for direction in (1, -1):
            for line in repeated[::direction]:
                neighbour = line - direction
                if numbers[line] == _NOT_FOUND and 0 <= neighbour < len(numbers):
                    beside = int(numbers[neighbour])
                    if beside != _NOT_FOUND and self._hashes[beside + direction] == hashes[line]:
                        numbers[line] = beside + direction
        return numbers

    def _pieces(self, held: Held, axis: int, numbers: Tensor) -> Iterator[Piece]:
        ours = _lines_of(positions_in(held.shape), axis)
        owners = torch.searchsorted(self._starts, numbers, right=True) - 1
        for owner in dict.fromkeys(owners[numbers != _NOT_FOUND].tolist()):
            source, source_axis = self._axes[owner]
            theirs = _lines_of(positions_in(source.shape), source_axis)
            is_owned = owners == owner
            there = theirs[numbers[is_owned] - self._starts[owner]]
            yield piece_of(source, ours[is_owned], there, self._store)

    def find_block(self, held: Held, source: Held) -> Pieces:
        """For a shard with no whole line: a run of the flattened tensor, or a cut on all axes."""
        ours, theirs = held.values().to(self._dtype), source.values().to(self._dtype)
        if held.is_constant or held.size < SHORTEST_LINE:
            return ()
        flat, first = theirs.reshape(-1), ours.reshape(-1)[:2]
        starts = ((flat[:-1] == first[0]) & (flat[1:] == first[1])).nonzero().flatten()
        here, there = positions_in(held.shape), positions_in(source.shape)
        for start in starts[:MOST_STARTS]:
            blocks = [there.view(-1)[start : start + held.size]]
            if ours.ndim == theirs.ndim:
                corner = torch.unravel_index(start, source.shape)
                box = there[tuple(slice(c, c + n) for c, n in zip(corner, held.shape, strict=True))]
                blocks += [box.reshape(-1)] if box.shape == ours.shape else []
            for block in blocks:
                if torch.equal(flat[block], ours.reshape(-1)[: len(block)]):
                    return (piece_of(source, here.view(-1)[: len(block)], block, self._store),)
        return ()


def _axes_of(held: Held) -> list[int]:
    """Its two longest, the last first. The others count experts, or a kernel's few taps."""
    if held.is_constant:
        return []
    longest = sorted(range(len(held.shape)), key=lambda axis: -held.shape[axis])[:2]
    return sorted((axis for axis in longest if held.shape[axis] >= SHORTEST_LINE), reverse=True)


def _lines_of(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])


@functools.lru_cache(maxsize=64)
def _multipliers(length: int) -> Tensor:
    return torch.randint(2**62, (length,), generator=torch.Generator().manual_seed(0)) * 2 + 1
