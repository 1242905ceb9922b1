"""Where all of a command's tensors lie in the baseline's, and what each is then called."""

import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from harness.events.recording import Recording
from harness.events.records import whole_name
from harness.events.tensors import TensorStore
from harness.placing.groups import Holdings
from harness.placing.held import Held, grouped, idle_copies
from harness.placing.pieces import Pieces, all_of
from harness.placing.renaming import Names, names_by_rank, renamed

ADVICE = "say how each is cut with --layout file.py:function"


@dataclass(frozen=True)
class Placement:
    command: Recording  # with a name for each distinct tensor, which the next three go by
    shapes: Mapping[str, tuple[int, ...]]
    pieces: Mapping[str, Pieces]
    guessed: frozenset[str]  # those whose place their values do not prove
    # Those that are replicas of each other whatever becomes of the guesses.
    certain: frozenset[str]
    # The baseline's matrices whose initial values no rank has, if the ranks have no other values.
    lacking: tuple[str, ...]
    method: str  # as in "placed by their initial values"
    source_names: Mapping[Held, str]  # a name for each distinct tensor of the baseline
    baseline_names: Names
    changes_nothing: bool  # each tensor is the baseline's of the same name

    @property
    def store(self) -> TensorStore:
        """Of the pieces' indices."""
        return self.command.store


def placement_of(
    command: Recording,
    placed: Mapping[Held, Pieces],
    guessed: Collection[Held],
    *,
    lacking: tuple[str, ...],
    method: str,
    source_names: Mapping[Held, str],
    baseline_names: Names,
) -> Placement:
    """Tensors with the same pieces are replicas, and get one name. `placed` is in order of rank."""
    replicas: dict[str, list[Held]] = {}
    for alike in grouped(placed, lambda held: (held.shape, placed[held] or held.name)):
        for same in _one_on_a_rank(alike):
            held = same[0]
            name = _name_of(held, placed[held], source_names, command.store)
            if name in replicas:  # as Q, K and V are, if the baseline has them fused
                name = f"{whole_name(name)}[rank {held.ranks[0]}'s {held.name}]"
            replicas[name] = same
    pieces = {name: placed[same[0]] for name, same in replicas.items()}
    cut = frozenset(
        name
        for name, same in replicas.items()
        if "[" in name or not is_all_of_its_source(same[0], pieces[name])
    )
    by_rank = names_by_rank((same, name) for name, same in replicas.items())
    holdings = {rank: _holdings(names, pieces, source_names) for rank, names in by_rank.items()}
    guessed_names = frozenset(n for n, same in replicas.items() if any(h in guessed for h in same))
    renames = [*by_rank.values(), *baseline_names.values()]
    return Placement(
        command=renamed(command, by_rank, holdings, placed=cut),
        shapes={name: same[0].shape for name, same in replicas.items()},
        pieces=pieces,
        guessed=guessed_names,
        certain=frozenset(n for n, same in replicas.items() if not same[0].is_constant)
        - guessed_names,
        lacking=lacking,
        method=method,
        source_names=source_names,
        baseline_names=baseline_names,
        changes_nothing=not (cut or idle_copies(command))
        and all(old == new for names in renames for old, new in names.items()),
    )


def is_all_of_its_source(held: Held, pieces: Pieces) -> bool:
    if len(pieces) != 1:
        return False
    return held.shape == pieces[0].source.shape and pieces == all_of(pieces[0].source)


def _one_on_a_rank(tensors: list[Held]) -> list[list[Held]]:
    """Two tensors of one rank are no replicas, even if the baseline ties them."""
    ranks = [rank for held in tensors for rank in held.ranks]
    return [tensors] if len(set(ranks)) == len(ranks) else grouped(tensors, lambda held: held.name)


def _name_of(
    held: Held, pieces: Pieces, source_names: Mapping[Held, str], store: TensorStore
) -> str:
    """The baseline's name. A part of that tensor also has its slice, or else its first rank."""
    by_its_rank = f"{pieces[0].source.name if pieces else held.name}[rank {held.ranks[0]}]"
    if len(pieces) != 1:
        return by_its_rank
    ((source, _, there),) = pieces
    if there.count == source.size:
        return source_names[source]
    positions = there.positions(store)
    first, last = (torch.unravel_index(end, source.shape) for end in positions.aminmax())
    spans = [range(start, end + 1) for start, end in zip(first, last, strict=True)]
    if source_names[source] != source.name or torch.Size(map(len, spans)).numel() != there.count:
        return by_its_rank
    slices = [
        ":" if len(span) == size else f"{span.start}:{span.stop}"
        for span, size in zip(spans, source.shape, strict=True)
    ]
    return f"{source.name}[{', '.join(slices).rstrip(':, ')}]"


def _holdings(
    names: Mapping[str, str], pieces: Mapping[str, Pieces], source_names: Mapping[Held, str]
) -> Holdings:
    held_pieces = [piece for name in names.values() for piece in pieces[name]]
    sources = {piece.source for piece in held_pieces}
    depths = [depth for depth, source in enumerate(source_names) if source in sources]
    return Holdings(
        shards=names,
        layers=frozenset(source_names[source] for source in sources),
        depth=statistics.median(depths or [0]),
        # An expert is a whole matrix, or one of a stack.
        has_experts=any(
            len(source.shape) > 2 or (len(source.shape) == 2 and there.count == source.size)
            for source, _, there in held_pieces
        ),
    )
