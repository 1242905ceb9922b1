"""Places the tensors whose values do not tell where they belong.

A constant tensor, such as a norm's gain or a zero bias, goes by its neighbours: a stage that calls
the baseline's `layers.2` its `layers.0` does so for the whole layer, and a bias is cut as the rows
of its weight are.

Weights that the command has drawn otherwise leave only a guess. The tensors of one *role*, which
is a name without its numbers, are joined along the axis on which the shapes differ, and are paired
in the order of their ranks and numbers. `confirming.py` then tests the guess.
"""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from harness.events.recording import Recording
from harness.events.steps import Step
from harness.events.tensors import TensorStore
from harness.placing.held import Held, grouped, numbers_in, role_of
from harness.placing.pieces import Piece, Pieces, all_of, piece_of, positions_in

NEIGHBOURS_TRIED = 8


class Neighbours:
    """Places a tensor by those on its rank that have been placed."""

    def __init__(self, command: Sequence[Held], baseline: Sequence[Held], store: TensorStore):
        self._store = store
        self._on_rank: dict[int, list[Held]] = {}
        for held in command:
            for rank in held.ranks:
                self._on_rank.setdefault(rank, []).append(held)
        self._by_name: dict[str, list[Held]] = {}
        for held in baseline:
            for name in (held.name, *held.aliases):
                self._by_name.setdefault(name, []).append(held)

    def place(self, held: Held, placed: Mapping[Held, Pieces]) -> Pieces:
        on_rank = self._on_rank[held.ranks[0]]
        position = on_rank.index(held)
        by_nearness = sorted(
            (-_shared_depth(held.name, other.name), abs(index - position), index)
            for index, other in enumerate(on_rank)
            if placed.get(other)
        )
        for *_, index in by_nearness[:NEIGHBOURS_TRIED]:
            neighbour = on_rank[index]
            if pieces := self._beside(held, neighbour, placed[neighbour]):
                return pieces
        return ()

    def _beside(self, held: Held, neighbour: Held, pieces: Pieces) -> Pieces:
        sources = [self._counterpart(held, neighbour, piece.source) for piece in pieces]
        is_whole = len(set(sources)) == 1 and sources[0] and sources[0].shape == held.shape
        is_in_its_module = held.name.rpartition(".")[0] == neighbour.name.rpartition(".")[0]
        may_be_a_bias = len(held.shape) == 1 or (held.is_constant and is_in_its_module)
        if may_be_a_bias and None not in sources and (is_in_its_module or not is_whole):
            for axes in _axes_with(held.shape, within=neighbour.shape):
                cut = [
                    self._along(axes, neighbour, piece, source)
                    for piece, source in zip(pieces, sources, strict=True)
                    if source
                ]
                if None not in cut:
                    return tuple(filter(None, cut))
        return all_of(sources[0]) if is_whole and sources[0] else ()

    def _counterpart(self, held: Held, neighbour: Held, its_source: Held) -> Held | None:
        """The baseline's tensor whose name is to the source's as this one's to its neighbour's."""
        for source_name in (its_source.name, *its_source.aliases):
            for name in _renamed(held.name, neighbour.name, source_name):
                for source in self._by_name.get(name, ()):
                    is_alike = source.is_constant == held.is_constant or len(held.shape) == 1
                    if set(source.ranks) & set(its_source.ranks) and is_alike:
                        return source
        return None

    def _along(
        self, axes: tuple[int, ...], neighbour: Held, piece: Piece, source: Held
    ) -> Piece | None:
        """The piece of a bias that is cut as these axes of its neighbour are."""
        ours = _coordinates(piece.here.positions(self._store), neighbour.shape, axes)
        there = piece.there.positions(self._store)
        for source_axes in _axes_with(source.shape, within=piece.source.shape):
            theirs = _coordinates(there, piece.source.shape, source_axes)
            mapped = torch.full([math.prod(neighbour.shape[axis] for axis in axes)], -1)
            mapped[ours] = theirs
            if torch.equal(mapped[ours], theirs):
                (here,) = (mapped >= 0).nonzero(as_tuple=True)
                if len(mapped[here].unique()) == len(here):
                    return piece_of(source, here, mapped[here], self._store)
        return None


def _axes_with(shape: tuple[int, ...], within: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The axes of a weight that have a bias's lengths. The biases of stacked experts have two."""
    lengths = [length for length in shape if length != 1]
    if len(lengths) < max(len(within), 2):
        for axes in itertools.combinations(range(len(within)), len(lengths)):
            if [within[axis] for axis in axes] == lengths:
                yield axes


def _coordinates(positions: Tensor, shape: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """The positions in a tensor that has only these axes."""
    flat = torch.zeros_like(positions)
    for axis in axes:
        flat = flat * shape[axis] + positions // math.prod(shape[axis + 1 :]) % shape[axis]
    return flat


def _shared_depth(name: str, other: str) -> int:
    """How many modules, from the outermost on, hold both."""
    return _shared_start(name.split(".")[:-1], other.split(".")[:-1])


def _shared_start(words: list[str], others: list[str]) -> int:
    are_equal = (word == other for word, other in zip(words, others, strict=False))
    return sum(itertools.takewhile(bool, are_equal))


def _renamed(name: str, neighbour: str, its_source: str) -> Iterator[str]:
    depth = _shared_depth(name, neighbour)
    rest, beside, source = (
        name.split(".")[depth:],
        neighbour.split(".")[depth:],
        its_source.split("."),
    )
    for prefix_length in dict.fromkeys((len(source) - len(beside), depth)):
        if 0 <= prefix_length < len(source):
            prefix, number = source[:prefix_length], source[prefix_length]
            if rest[0].isdigit() and beside[0].isdigit() and number.isdigit():
                shifted = int(rest[0]) + int(number) - int(beside[0])
                yield ".".join([*prefix, str(shifted), *rest[1:]])
            else:
                yield ".".join([*prefix, *rest])


class Guess(NamedTuple):
    """What names and shapes leave open."""

    # Roles whose shards have a part of every section, such as of Q, K and V. The number counts
    # the role's ways to be fused from 1.
    fused: tuple[tuple[str, int], ...] = ()
    # Ranks take whole stretches of the first number in a name, or of the last, or take turns.
    numbering: Literal["stages", "experts", "in turns"] = "stages"
    are_shards_adjacent: bool = True  # the ranks that share a layer follow each other


Replicas = list[Held]
Whole = list[Replicas]  # its shards, in order


class Roles:
    """Guesses from names and shapes."""

    def __init__(self, run: Recording, command: Sequence[Held], baseline: Sequence[Held]) -> None:
        self._store, self._baseline = run.store, baseline
        self._stages = _stages_of(run.steps[0], command)
        self._roles = {role for held in baseline for role in held.roles}
        self.ways_to_fuse: dict[str, int] = {}  # by role, as far as calls of `place` have shown
        first, last = run.steps[0], run.steps[-1]
        # Replicas start alike. So may shards, which then part, or else read the same samples.
        # Experts that DDP has taken for replicas do neither.
        self._ways_to_tell_shards: list[Callable[[Held], Hashable]] = [
            lambda held: held.initial,
            lambda held: (held.initial, held.digests_in(last.after)),
            lambda held: sum(first.read_the_same(held.ranks[0], r) for r in range(held.ranks[0])),
            lambda held: held.ranks[0] if "expert" in held.name.lower() else 0,
        ]

    def place(
        self, tensors: Sequence[Held], taken: Collection[Held], guess: Guess
    ) -> dict[Held, Pieces]:
        """`taken` are the baseline's tensors that have been found already."""
        placed: dict[Held, Pieces] = {}
        for ours in grouped(tensors, lambda held: self._baselines_role(held.role)):
            role = self._baselines_role(ours[0].role)
            named = [
                (name, held)
                for held in self._baseline
                for name in (held.name, *held.aliases)
                if role_of(name) == role and (held not in taken or held.aliases)
            ]
            if {name for name, _ in named} == {held.name for held in ours}:
                for same_name in grouped(ours, lambda held: held.name):
                    theirs = [held for name, held in named if name == same_name[0].name]
                    placed |= self._place_role(same_name, theirs, guess)
            elif named:
                placed |= self._place_role(ours, list(dict.fromkeys(h for _, h in named)), guess)
        return placed

    def place_left_over(
        self, tensors: Sequence[Held], taken: Collection[Held], guess: Guess
    ) -> dict[Held, Pieces]:
        """Constants that no role fits, as a last norm in a stage's `nn.Sequential`.

        They go by their shape and the last word of their name.
        """

        def key(held: Held) -> Hashable:
            return held.shape, held.name.rpartition(".")[2], held.is_constant

        placed: dict[Held, Pieces] = {}
        for ours in grouped((held for held in tensors if held.is_constant), key):
            if theirs := [h for h in self._baseline if h not in taken and key(h) == key(ours[0])]:
                placed |= self._place_role(ours, theirs, guess)
        return placed

    def _baselines_role(self, role: str) -> str:
        """A stage may keep its layers under another attribute."""
        if role in self._roles:
            return role
        ending = role.split(".")[::-1]
        shared = {other: _shared_start(ending, other.split(".")[::-1]) for other in self._roles}
        best = [other for other, length in shared.items() if length == max(shared.values())]
        return best[0] if len(best) == 1 and shared[best[0]] > 1 else role

    def _place_role(self, ours: list[Held], theirs: list[Held], guess: Guess) -> dict[Held, Pieces]:
        for may_pad, tell in itertools.product((False, True), self._ways_to_tell_shards):
            for their_wholes in _arrangements(theirs, lambda held: held, guess, stages={}):
                for our_wholes in _arrangements(ours, tell, guess, self._stages):
                    pairs = list(zip(our_wholes, their_wholes, strict=False))
                    axes = [_axis_of_the_cut(*pair, may_pad) for pair in pairs]
                    if len(our_wholes) == len(their_wholes) and None not in axes:
                        return {
                            held: pieces
                            for pair, axis in zip(pairs, axes, strict=True)
                            for held, pieces in self._cut(*pair, axis or 0, guess)
                        }
        if len(theirs) == 1 and all(held.shape == theirs[0].shape for held in ours):
            return dict.fromkeys(ours, all_of(theirs[0]))  # replicas that are not alike
        return {}

    def _cut(
        self, ours: Whole, theirs: Whole, axis: int, guess: Guess
    ) -> Iterator[tuple[Held, Pieces]]:
        sources = [shard[0] for shard in theirs]
        if [shard[0].shape for shard in ours] == [source.shape for source in sources]:
            for shard, source in zip(ours, sources, strict=True):
                yield from ((held, all_of(source)) for held in shard)
            return
        role, ways = sources[0].role, self._sections(ours, theirs, axis)
        self.ways_to_fuse[role] = len(ways)
        way = dict(guess.fused).get(role, 0)
        sections = ways[way - 1] if 0 < way <= len(ways) else ()
        their_indices = _indices_in_the_whole(theirs, axis, sections)
        for shard, indices in zip(ours, _indices_in_the_whole(ours, axis, sections), strict=True):
            pieces = []
            for source, others in zip(sources, their_indices, strict=True):
                (kept,) = torch.isin(indices, others).nonzero(as_tuple=True)
                if len(kept):
                    here = positions_in(shard[0].shape).index_select(axis, kept)
                    found = torch.searchsorted(others, indices[kept])
                    there = positions_in(source.shape).index_select(axis, found)
                    pieces.append(piece_of(source, here, there, self._store))
            yield from ((held, tuple(pieces)) for held in shard)

    def _sections(self, ours: Whole, theirs: Whole, axis: int) -> list[tuple[int, ...]]:
        """Their lengths, for each way in which the shapes suggest that the tensor is fused.

        A layer beside it takes in what the queries give, or one half of a gate and up projection.
        """
        source, length = theirs[0][0], _length(theirs, axis)
        if len(source.shape) < 2 or length != _length(ours, axis):
            return []
        inputs = {
            size * len(theirs)
            for held in self._baseline
            if len(held.shape) == len(source.shape) and held.role != source.role
            if _shared_depth(held.name, source.name) >= source.name.count(".") - 1
            for size in held.shape[-2:]
        }
        ways: list[tuple[int, ...]] = [(length // 2, length // 2)] if length // 2 in inputs else []
        ways += [(q, (length - q) // 2, (length - q) // 2) for q in inputs if length <= 3 * q]
        counts = (len(ours), len(theirs))
        return [
            sections
            for sections in ways
            if sum(sections) == length and min(sections) > 0
            if not any(section % count for section in sections for count in counts)
        ]


def _arrangements(
    tensors: list[Held], tell: Callable[[Held], Hashable], guess: Guess, stages: Mapping[int, int]
) -> Iterator[list[Whole]]:
    """The ways to join them into whole tensors, in the order of the layers. Few shards first."""
    by_name = [grouped(same_name, tell) for same_name in grouped(tensors, lambda held: held.name)]
    for count in range(1, min(map(len, by_name)) + 1):
        if any(len(shards) % count for shards in by_name):
            continue
        wholes = []
        for shards in by_name:
            stride = len(shards) // count
            for index in range(stride):
                adjacent = shards[index * count : (index + 1) * count]
                wholes.append(adjacent if guess.are_shards_adjacent else shards[index::stride])
        yield sorted(wholes, key=lambda whole: _place_in_the_model(whole[0][0], guess, stages))


def _stages_of(step: Step, tensors: Sequence[Held]) -> dict[int, int]:
    """By rank, the lowest of its stage: of the ranks that start a tensor alike, as a router."""
    stages = {rank: rank for rank in step.ranks}
    drawn = (held for held in tensors if not held.is_constant)
    for alike in grouped(drawn, lambda h: (h.name, h.initial, h.ranks[0] in step.losses)):
        ranks = [rank for held in alike for rank in held.ranks]
        stages |= dict.fromkeys(ranks, min(stages[rank] for rank in ranks))
    return stages


def _place_in_the_model(held: Held, guess: Guess, stages: Mapping[int, int]) -> tuple[int, ...]:
    numbers, rank = numbers_in(held.name), held.ranks[0]
    if guess.numbering == "stages":
        return (rank, *numbers)
    if guess.numbering == "experts":
        return (stages.get(rank, 0), *numbers[:-1], rank, *numbers[-1:])
    return (*numbers, rank)


def _length(whole: Whole, axis: int) -> int:
    return sum(shard[0].shape[axis] for shard in whole)


def _axis_of_the_cut(ours: Whole, theirs: Whole, may_pad: bool) -> int | None:
    """None if they cannot be the same tensor."""
    our_shapes, their_shapes = ([shard[0].shape for shard in whole] for whole in (ours, theirs))
    shapes = our_shapes + their_shapes
    if our_shapes == their_shapes:
        return 0
    if len(set(map(len, shapes))) > 1:
        return None
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if len(axes) != 1:
        return None
    fits = _length(ours, axes[0]) == _length(theirs, axes[0])
    return axes[0] if fits or (may_pad and max(len(ours), len(theirs)) > 1) else None


def _indices_in_the_whole(whole: Whole, axis: int, sections: tuple[int, ...]) -> list[Tensor]:
    """For each shard, in rising order."""
    indices = torch.arange(_length(whole, axis))
    if not sections:
        return list(indices.split([shard[0].shape[axis] for shard in whole]))
    parts = [section.chunk(len(whole)) for section in indices.split(sections)]
    return [torch.cat(of_one_shard) for of_one_shard in zip(*parts, strict=True)]
