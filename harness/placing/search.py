"""Makes complete placements of a command's tensors in the baseline's, the likeliest first.

Each way of placing is kept only for the kinds of tensors that it covers whole. A script that seeds
its ranks alike draws some rows that the baseline has too, which would place a shard by chance.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch

from harness.events.recording import Recording
from harness.judge.verdict import CannotJudge, shortlist
from harness.placing.alone import names_of, separate
from harness.placing.by_function import place_by_function
from harness.placing.by_names import Guess, Neighbours, Roles
from harness.placing.by_values import Lines
from harness.placing.held import Held, grouped, held_tensors
from harness.placing.pieces import Index, Pieces, covered, has_the_values_of
from harness.placing.placement import ADVICE, Placement, is_all_of_its_source, placement_of
from harness.placing.renaming import names_by_rank, renamed

MOST_PLACEMENTS = 8  # each costs a run of the baseline
MOST_FUSIONS = 16

Placed = dict[Held, Pieces]


def placements(command: Recording, survey: Recording, layout: str | None) -> Iterator[Placement]:
    """`survey` is the baseline's start from its own weights. Raises if nothing can be placed."""
    search = _Search(command, survey, layout)
    seen: list[Placed] = []
    fewest_unplaced: list[str] = []
    for placed, guessed in search.attempts():
        if unplaced := search.unplaced(placed):
            fewest_unplaced = min(fewest_unplaced or unplaced, unplaced, key=len)
        elif placed not in seen:
            seen.append(placed)
            yield search.placement(placed, guessed)
            if not guessed or len(seen) == MOST_PLACEMENTS:
                return
    if not seen and (lacking := search.lacking()):
        raise CannotJudge(
            f"the baseline trains parameters that the command lacks: {shortlist(lacking)}. Its "
            "other weights were all found, so either a layer is on no rank, or the models differ"
        )
    if not seen:
        raise CannotJudge(
            "the command's tensors cannot be placed in the baseline's, by their values or by their "
            f"names and shapes: {shortlist(tuple(fewest_unplaced))}. If both train the same model, "
            f"start them from the same weights, or {ADVICE}"
        )


class _Search:
    def __init__(self, command: Recording, survey: Recording, layout: str | None) -> None:
        self._run, self._store = command, command.store
        self._ours = held_tensors(command)
        replicas = separate(survey).replicas
        self._theirs = list(map(_as_one, replicas))
        self._source_names = dict(zip(self._theirs, names_of(replicas), strict=True))
        self._baseline_names = names_by_rank(zip(replicas, names_of(replicas), strict=True))
        self._survey = renamed(survey, self._baseline_names)
        self._given: Placed = {}
        if layout:
            by_name = {alias: held for held in self._theirs for alias in held.aliases}
            by_name |= {name: held for held, name in self._source_names.items()}
            self._given = place_by_function(layout, self._ours, by_name, self._store)
        self._neighbours = Neighbours(self._ours, self._theirs, self._store)
        self._roles = Roles(command, self._ours, self._theirs)

    def attempts(self) -> Iterator[tuple[Placed, set[Held]]]:
        """Each with those of its tensors that are guessed."""
        by_values = self._in_whole_kinds(self._by_values, beside=self._given)
        starts = [by_values, {}] if by_values else [by_values]
        yield from (self._completed(start, Guess()) for start in starts)
        ways = self._roles.ways_to_fuse
        choices = itertools.product(*(range(count, -1, -1) for count in ways.values()))
        fusions = [
            tuple(zip(ways, c, strict=True)) for c in itertools.islice(choices, MOST_FUSIONS)
        ]
        for is_adjacent in (True, False):
            for numbering in ("stages", "experts", "in turns"):
                for fused, start in itertools.product(fusions, starts):
                    yield self._completed(start, Guess(fused, numbering, is_adjacent))

    @functools.cached_property
    def _by_values(self) -> Placed:
        dtypes = {part.dtype for held in (*self._ours, *self._theirs) for part in held.parts}
        dtype = torch.float16 if torch.float16 in dtypes else torch.bfloat16
        lines = Lines(self._theirs, dtype, self._store)
        found: Placed = {}
        by_name = {held.name: held for held in self._theirs}
        for alike in grouped(self._left(self._given), lambda held: (held.name, held.initial)):
            pieces, namesake = lines.find(alike[0]), by_name.get(alike[0].name)
            if not pieces and namesake and namesake.shape != alike[0].shape:
                # Of layers that start as clones, only the name tells which one it is.
                its_lines = Lines([namesake], dtype, self._store)
                pieces = its_lines.find(alike[0]) or its_lines.find_block(alike[0], namesake)
            found |= dict.fromkeys(alike, pieces) if pieces else {}
        return found

    def _completed(self, by_values: Placed, guess: Guess) -> tuple[Placed, set[Held]]:
        placed = self._given | by_values
        drawn = list(filter(_is_a_drawn_matrix, self._left(placed)))
        by_roles = self._roles.place(drawn, _sources(placed), guess)
        placed |= by_roles
        beside = {held: self._neighbours.place(held, placed) for held in self._left(placed)}
        placed |= self._in_whole_kinds({h: p for h, p in beside.items() if p}, beside=placed)
        by_roles |= self._roles.place(self._left(placed), _sources(placed), guess)
        placed |= by_roles
        placed |= dict.fromkeys(filter(self._is_all_padding, self._left(placed)), ())
        left_over = self._roles.place_left_over(self._left(placed), _sources(placed), guess)
        placed |= left_over

        guessed = {held for held in by_roles if not self._is_its_namesake(held, placed[held])}
        # The only one of its shape that is left over on both sides is no guess.
        for alike in grouped(left_over, lambda held: (held.shape, held.name.rpartition(".")[2])):
            if len({(held.name, left_over[held]) for held in alike}) > 1:
                guessed.update(alike)
        guessed |= {h for h, p in self._given.items() if not self._is_proved_by_values(h, p)}
        # Two layers that the scripts build in another order get each other's random numbers.
        roles = {held.role for held in self._theirs}
        is_redrawn = not all(
            held in by_roles and self._is_proved_by_values(held, placed[held]) for held in drawn
        )
        for held, pieces in by_values.items():
            is_crossed = held.role in roles and not any(
                held.role in piece.source.roles for piece in pieces
            )
            if is_crossed or (is_redrawn and not self._is_its_namesake(held, pieces)):
                guessed.add(held)
        return placed, guessed

    def _left(self, placed: Placed) -> list[Held]:
        return [held for held in self._ours if held not in placed]

    def _is_its_namesake(self, held: Held, pieces: Pieces) -> bool:
        """Whether it is all of the baseline's one tensor of its name, or of one of its names."""
        if not is_all_of_its_source(held, pieces):
            return False
        source = pieces[0].source
        is_the_only = self._source_names[source] == source.name
        names = {held.name, *held.aliases}
        return is_the_only and not names.isdisjoint((source.name, *source.aliases))

    def _is_proved_by_values(self, held: Held, pieces: Pieces) -> bool:
        return not held.is_constant and has_the_values_of(held, pieces, self._store)

    def _is_all_padding(self, held: Held) -> bool:
        """As the last shard of a small vocabulary may be."""
        by_rank = held.step.gradient_slices.get(held.name, {})
        ours = [by_rank[rank].norm for rank in held.ranks if rank in by_rank]
        return bool(ours) and not any(ours) and any(gradient.norm for gradient in by_rank.values())

    def _in_whole_kinds(self, found: Placed, beside: Placed) -> Placed:
        """Those of `found` whose sources' kinds are then covered."""
        kinds = {source.kind for source in _sources(found)}
        lacking = {source.kind for source in self._uncovered(beside | found, kinds)}
        return {
            held: pieces
            for held, pieces in found.items()
            if not any(piece.source.kind in lacking for piece in pieces)
        }

    def _uncovered(self, placed: Placed, kinds: set[Hashable] | None = None) -> list[Held]:
        """The baseline's tensors of which more than padding is left over."""
        indices: defaultdict[Held, set[Index]] = defaultdict(set)
        for piece in itertools.chain.from_iterable(placed.values()):
            indices[piece.source].add(piece.there)
        names = {source.name for source in indices}
        uncovered = []
        for source in self._theirs:
            if Index(source.size) in indices[source] or not (kinds is None or source.kind in kinds):
                continue
            is_covered = covered(source, indices[source], self._store)
            if not is_covered.all() and not self._is_padding(source, ~is_covered, names):
                uncovered.append(source)
        return uncovered

    def _is_padding(self, source: Held, elements: torch.Tensor, placed_names: set[str]) -> bool:
        """Whether the baseline gives these elements no gradient, though it gives the others one."""
        step, name = self._survey.steps[0], self._source_names[source]
        if name not in step.gradient_slices or source.name not in placed_names:
            return False
        shards = [n for held, n in self._source_names.items() if held.name == source.name]
        norms = (g.norm for shard in shards for g in step.gradient_slices.get(shard, {}).values())
        return any(norms) and not step.gradient_values(name).reshape(-1)[elements].any()

    def unplaced(self, placed: Placed) -> list[str]:
        """A frozen tensor counts only if the other run has one left over too."""
        ours, theirs = self._left(placed), self._uncovered(placed)
        if not (ours and theirs):
            ours, theirs = ([held for held in side if held.is_trained] for side in (ours, theirs))
        named = [
            f"{same[0].name} {list(same[0].shape)}"
            for same in grouped(ours, lambda held: held.name)
        ]
        return named or [f"the baseline's {held.name} {list(held.shape)}" for held in theirs]

    def lacking(self) -> tuple[str, ...]:
        """The baseline's matrices of which the command has nothing, if it has no others."""
        found = self._given | self._by_values
        if not found or any(map(_is_a_drawn_matrix, self._left(found))):
            return ()
        sources = _sources(found)
        lacking = (h for h in self._theirs if _is_a_drawn_matrix(h) and h not in sources)
        return tuple(held.name for held in lacking if held.is_trained)

    def placement(self, placed: Placed, guessed: set[Held]) -> Placement:
        method = "by their names and shapes" if guessed else "by their initial values"
        return placement_of(
            self._run,
            {held: placed[held] for held in self._ours if held in placed},
            guessed,
            lacking=self.lacking(),
            method="as --layout says" if self._given else method,
            source_names=self._source_names,
            baseline_names=self._baseline_names,
        )


def _as_one(replicas: list[Held]) -> Held:
    names = dict.fromkeys(name for held in replicas for name in (held.name, *held.aliases))
    ranks = tuple(rank for held in replicas for rank in held.ranks)
    return dataclasses.replace(replicas[0], ranks=ranks, aliases=tuple(names)[1:])


def _is_a_drawn_matrix(held: Held) -> bool:
    return len(held.shape) > 1 and not held.is_constant


def _sources(placed: Placed) -> set[Held]:
    return {piece.source for pieces in placed.values() for piece in pieces}
