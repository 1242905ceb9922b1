"""Takes the places of the command's tensors from the user's `--layout file.py:function`.

The function cuts a rank's tensor out of the baseline's. It is given tensors whose elements are
their own numbers, so its result says where each element came from, whatever operations it used.
"""

import bisect
import itertools
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.events.tensors import TensorStore
from harness.judge.verdict import CannotJudge
from harness.placing.held import Held
from harness.placing.pieces import Piece, Pieces, piece_of
from harness.unexpected import described


class _Numbered(Mapping[str, Tensor]):
    """The baseline's tensors. Their elements count from 1, so that a zero is padding."""

    def __init__(self, baseline: Mapping[str, Held]) -> None:
        self.tensors = list(dict.fromkeys(baseline.values()))
        self.starts = list(itertools.accumulate((held.size for held in self.tensors), initial=1))
        self._by_name = baseline

    def __getitem__(self, name: str) -> Tensor:
        held = self._by_name[name]
        start = self.starts[self.tensors.index(held)]
        return torch.arange(start, start + held.size, dtype=torch.float64).view(held.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


def place_by_function(
    spec: str, command: Sequence[Held], baseline: Mapping[str, Held], store: TensorStore
) -> dict[Held, Pieces]:
    """Without the tensors for which the function returns None."""
    function, numbered, placed = _load(spec), _Numbered(baseline), {}
    for held in command:
        call = f"--layout {spec}, for {held.name} on rank {held.ranks[0]},"
        try:
            cut = function(held.name, held.ranks[0], numbered)
        except Exception as error:
            raise CannotJudge(f"{call} failed with {described(error)}") from None
        if cut is None:
            continue
        if not isinstance(cut, Tensor) or cut.shape != held.shape:
            got = f"the shape {tuple(cut.shape)}" if isinstance(cut, Tensor) else type(cut).__name__
            raise CannotJudge(f"{call} gave {got}, and not a tensor of the shape {held.shape}")
        numbers = cut.reshape(-1).long()
        is_inside = numbers.min() >= 0 and numbers.max() < numbered.starts[-1]
        if cut.dtype != torch.float64 or not is_inside or not torch.equal(numbers, cut.flatten()):
            raise CannotJudge(f"{call} changed the values: it may only cut, move, join and pad")
        placed[held] = tuple(_pieces(numbers, numbered, store))
    return placed


def _pieces(numbers: Tensor, numbered: _Numbered, store: TensorStore) -> Iterator[Piece]:
    is_left = numbers > 0
    while is_left.any():
        index = bisect.bisect(numbered.starts, int(numbers[is_left][0])) - 1
        start, stop = numbered.starts[index : index + 2]
        (here,) = ((start <= numbers) & (numbers < stop)).nonzero(as_tuple=True)
        is_left[here] = False
        yield piece_of(numbered.tensors[index], here, numbers[here] - start, store)


def _load(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    try:
        function = runpy.run_path(file).get(name)
    except (Exception, SystemExit) as error:
        raise CannotJudge(f"--layout: {file} failed with {described(error)}") from None
    if not callable(function):
        raise CannotJudge(f"--layout: {file} has no function {name}")
    return function
