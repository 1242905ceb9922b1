"""Where the plain model's parameters lie in one of Megatron's, which may fuse, turn or pad them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.judge.slices import Region, Slice, plain


class Piece(NamedTuple):
    name: str  # in the plain model
    region: Region  # in the order in which Megatron holds it
    runs: tuple[range, ...]  # of Megatron's flattened tensor, in rising order

    def within(self, start: int, length: int) -> tuple[Region, list[range]]:
        """What a run of Megatron's tensor has of this piece, and where in that run."""
        before = sum(len(run[: max(start - run.start, 0)]) for run in self.runs)
        runs = [range(max(r.start - start, 0), min(r.stop - start, length)) for r in self.runs]
        return self.region.part(before, sum(map(len, runs))), [run for run in runs if run]

    def cut(self, tensor: Tensor, start: int = 0) -> Slice:
        """`tensor` holds the elements of Megatron's from `start` on."""
        flat = plain(tensor).reshape(-1)
        region, runs = self.within(start, len(flat))
        return Slice(region, joined(flat, runs))

    def fill(self, tensor: Tensor, whole: Tensor) -> None:
        parts = self.region.of(whole).split([len(run) for run in self.runs])
        for run, part in zip(self.runs, parts, strict=True):
            tensor.view(-1)[run.start : run.stop] = part


def joined(flat: Tensor, runs: Sequence[range]) -> Tensor:
    parts = [flat[run.start : run.stop] for run in runs] or [flat[:0]]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
