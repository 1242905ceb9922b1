"""Says which elements of one of the command's tensors are which elements of the baseline's."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from harness.events.records import Part
from harness.events.tensors import Keep, TensorStore
from harness.placing.held import Held


class Index(Struct, frozen=True):
    """Positions in a flattened tensor. Equal ones compare equal."""

    count: int
    start: int = 0
    # If they do not follow each other. In the store, all layers that are cut alike share one file.
    listed: Part | None = None

    @classmethod
    def of(cls, positions: Tensor, store: TensorStore) -> "Index":
        positions = positions.reshape(-1)
        if bool((positions.diff() == 1).all()):
            return cls(len(positions), start=int(positions[0]))
        return cls(len(positions), listed=store.add(positions, Keep.VALUES))

    def selector(self, store: TensorStore) -> Tensor | slice:
        if self.listed:
            return store.values(self.listed)
        return slice(self.start, self.start + self.count)

    def positions(self, store: TensorStore) -> Tensor:
        if self.listed:
            return store.values(self.listed)
        return torch.arange(self.start, self.start + self.count)


class Piece(NamedTuple):
    """The elements `here` in a command's tensor are those `there` in the baseline's `source`."""

    source: Held
    here: Index
    there: Index


# Of one of the command's tensors. What is in none of them is padding.
Pieces = tuple[Piece, ...]


def piece_of(source: Held, here: Tensor, there: Tensor, store: TensorStore) -> Piece:
    """In the order of `here`, so that two replicas get equal pieces however they were found."""
    here, there = here.reshape(-1), there.reshape(-1)
    if not bool((here.diff() > 0).all()):
        here, order = here.sort()
        there = there[order]
    return Piece(source, Index.of(here, store), Index.of(there, store))


def all_of(source: Held) -> Pieces:
    return (Piece(source, Index(source.size), Index(source.size)),)


def positions_in(shape: tuple[int, ...]) -> Tensor:
    """A tensor whose elements are their own positions. Cutting it shows where a cut lies."""
    return torch.arange(torch.Size(shape).numel()).view(shape)


def covered(source: Held, indices: Iterable[Index], store: TensorStore) -> Tensor:
    """For each element of the baseline's flattened tensor, whether it is among these."""
    is_covered = torch.zeros(source.size, dtype=torch.bool)
    for index in set(indices):
        is_covered[index.selector(store)] = True
    return is_covered


def has_the_values_of(held: Held, pieces: Pieces, store: TensorStore) -> bool:
    """Whether it starts with the baseline's weights there, as far as 16 bits tell."""
    ours = held.values().reshape(-1)
    for source, here, there in pieces:
        theirs = source.values().reshape(-1)[there.selector(store)].float()
        if not torch.allclose(ours[here.selector(store)].float(), theirs, rtol=2**-7, atol=1e-7):
            return False
    return True
