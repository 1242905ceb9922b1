"""Turns the events of an optimizer that steps copies into events about the model's parameters.

A parameter whose copies are found is then like one that ZeRO has sharded: the copies are its master
weights, and it has their gradient, settings and state. Of any other parameter only the model's own
weights are known, as this step and the next one found them. It is judged by that effect.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from harness.events.copy_places import CopyPlacer, Placed, Run, Values
from harness.events.records import (
    OptimizerStepped,
    ParamGroup,
    Part,
    Parts,
    StateEntry,
    StepBegan,
    is_a_copy,
    model_prefix,
)
from harness.events.steps import Step
from harness.events.tensors import Keep, TensorStore
from harness.judge.slices import Region, Slice

MOMENTS = 3  # the steps by whose results a copy is recognised

# By rank, and then by the name of a copy.
_Places = dict[int, dict[str, Placed]]


def with_copies_placed(steps: list[Step]) -> list[Step]:
    if not any(event.copied for step in steps for event in step.stepped):
        return steps
    launches = itertools.groupby(steps, key=lambda step: step.process.first_step)
    return [step for _, launch in launches for step in _Launch(list(launch)).steps()]


def _steps_a_copy(event: OptimizerStepped) -> bool:
    copies = filter(is_a_copy, event.before)
    return event.is_skipped or any(
        name in event.gradients or event.after[name].digest != event.before[name].digest
        for name in copies
    )


def _weights_found_by(step: Step, rank: int) -> Parts:
    """The model's weights as its script had left them, before a baseline was given others."""
    events = [event for event in step.stepped if event.rank == rank and event.copied]
    return events[0].copied | step.began[rank].left if events else {}


class _Launch:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._store = steps, steps[0].store
        placer = CopyPlacer(steps[0].process.world_size)
        self._places: _Places = {rank: self._place(rank, placer) for rank in steps[0].ranks}
        self._placed, self._unplaced = set[str](), set[str]()
        # Otherwise the optimizer holds stray tensors, and the parameters are in none.
        self._are_stepped = any(map(_steps_a_copy, (e for s in steps for e in s.stepped)))
        if self._are_stepped:
            self._placed = self._covered_names()
            self._unplaced = self._names_to_judge_by_effect()

    def _place(self, rank: int, placer: CopyPlacer) -> dict[str, Placed]:
        turns: dict[str, list[tuple[int, OptimizerStepped]]] = defaultdict(list)
        for index, step in enumerate(self._steps):
            for event in step.stepped:
                first_copy = next(filter(is_a_copy, event.before), None)
                if event.rank == rank and first_copy and not event.is_skipped:
                    turns[model_prefix(first_copy)].append((index, event))
        places: dict[str, Placed] = {}
        for of_an_optimizer in turns.values():
            moments = [
                (event.after, _weights_found_by(self._steps[index + 1], rank))
                for index, event in of_an_optimizer
                if index + 1 < len(self._steps)
            ][-MOMENTS:]
            index, first = of_an_optimizer[0]
            # If no step followed, the copies' first values must do.
            moments = moments or [(first.before, _weights_found_by(self._steps[index], rank))]
            copies = {
                name: Values([self._store.values(c[name]) for c, _ in moments], group)
                for name, group in first.group_of.items()
                if is_a_copy(name)
            }
            taken = {run.name for placed in places.values() for run in placed.runs}
            weights = {
                name: Values([self._store.values(w[name]) for _, w in moments])
                for name in moments[0][1]
                if name not in taken
            }
            places |= placer.place(copies, weights)
        return places

    def _covered_names(self) -> set[str]:
        """The parameters whose runs, over all ranks, have neither a gap nor an overlap."""
        spans: dict[tuple[str, int], set[tuple[int, int]]] = defaultdict(set)
        for rank, places in self._places.items():
            weights = self._all_weights(rank)
            for run in (run for placed in places.values() for run in placed.runs):
                spans[run.name, weights[run.name].region.size].add((run.start, run.length))
        faulty = set()
        for (name, size), found in spans.items():
            starts, lengths = zip(*sorted(found), strict=True)
            if [*starts, size] != list(itertools.accumulate(lengths, initial=0)):
                faulty.add(name)
        return {name for name, _ in spans} - faulty

    def _all_weights(self, rank: int) -> Parts:
        readings = (_weights_found_by(step, rank) for step in self._steps)
        return {name: part for reading in readings for name, part in reading.items()}

    def _names_to_judge_by_effect(self) -> set[str]:
        """Once all copies are accounted for, a parameter that never moves is in no optimizer."""
        all_placed = [placed for places in self._places.values() for placed in places.values()]
        names = {run.name for placed in all_placed for run in placed.runs}
        is_complete = all(placed.is_complete for placed in all_placed)
        for step, following in zip(self._steps, [*self._steps[1:], None], strict=True):
            for event in step.stepped:
                after = _weights_found_by(following, event.rank) if following else {}
                for name, part in event.copied.items():
                    if not is_complete or after.get(name, part).digest != part.digest:
                        names.add(name)
        return names - self._placed

    def steps(self) -> Iterator[Step]:
        for step, following in zip(self._steps, [*self._steps[1:], None], strict=True):
            stepped, ranks_seen = [], set()
            for event in step.stepped:
                if any(map(is_a_copy, event.before)):
                    translated = self._with_places(event)
                    if event.rank not in ranks_seen:
                        translated = self._with_unplaced(translated, following)
                    ranks_seen.add(event.rank)
                    event = translated if self._are_stepped else replace(translated, strays=1)
                stepped.append(replace(event, copied={}, copy_names=frozenset()))
            copy_names = frozenset().union(*(event.copy_names for event in step.stepped))
            began = {rank: _without(began, copy_names) for rank, began in step.began.items()}
            yield Step(number=step.number, began=began, stepped=stepped, store=step.store)

    def _with_places(self, event: OptimizerStepped) -> OptimizerStepped:
        new = _without_copies(event)
        store, whole_replays = self._store, set(new.to_replay_whole)
        flat_norm_rounding = event.flat_norm_rounding
        for copy, placed in self._places[event.rank].items():
            for run in placed.runs if copy in event.before else ():
                if run.name not in self._placed:
                    continue
                name, shape = run.name, event.before[copy].region.shape
                region = event.copied[name].region.part(run.start, run.length)
                new.before[name] = _cut(event.before[copy], run, region, store)
                new.after[name] = _cut(event.after[copy], run, region, store)
                for old, state in (
                    (event.state_before, new.state_before),
                    (event.state_after, new.state_after),
                ):
                    entries = old.get(copy, {}).items()
                    state[name] = {k: _cut_state(e, shape, run, region, store) for k, e in entries}
                if copy in event.group_of:
                    group = event.groups[event.group_of[copy]]
                    group = replace(group, is_of_copies=True, is_guessed=run.is_guessed)
                    new.group_of[name] = _index_in(new.groups, group)
                    whole_replays.add(name)
                if shape != region.shape:
                    new.shard_shapes[name] = shape
                if gradient := event.gradients.get(copy):
                    values = store.values(gradient.part)[run.offset : run.offset + run.length]
                    new.gradients[name] = store.add_gradient(Slice(region, values), Keep.VALUES)
                    flat_norm_rounding = max(flat_norm_rounding, gradient.norm_rounding)
        return replace(
            new, to_replay_whole=frozenset(whole_replays), flat_norm_rounding=flat_norm_rounding
        )

    def _with_unplaced(self, event: OptimizerStepped, following: Step | None) -> OptimizerStepped:
        after = _weights_found_by(following, event.rank) if following else {}
        for name in filter(self._unplaced.__contains__, event.copied):
            event.before[name] = event.copied[name]
            event.after[name] = after.get(name, event.copied[name])
            if event.groups:
                optimizer = replace(event.groups[0].optimizer, gradients="unseen")
                group = ParamGroup(optimizer, index=0, settings={}, is_unfinished=not after)
                event.group_of[name] = _index_in(event.groups, group)
        return event


def _index_in(groups: list[ParamGroup], group: ParamGroup) -> int:
    """It is appended if it is new."""
    if group not in groups:
        groups.append(group)
    return groups.index(group)


def _without_copies(event: OptimizerStepped) -> OptimizerStepped:
    """Its lists and dictionaries are new, and may be filled."""

    def is_kept(name: str) -> bool:
        return not is_a_copy(name) and name not in event.copy_names

    by_name = "group_of before after gradients state_before state_after updates shard_shapes"
    fields = {
        field: {name: v for name, v in getattr(event, field).items() if is_kept(name)}
        for field in by_name.split()
    }
    whole_replays = frozenset(filter(is_kept, event.to_replay_whole))
    return replace(event, groups=list(event.groups), to_replay_whole=whole_replays, **fields)


def _cut(part: Part, run: Run, region: Region, store: TensorStore) -> Part:
    if run.length == part.region.size:
        return replace(part, region=region)
    values = store.values(part)[run.offset : run.offset + run.length]
    return store.add(Slice(region, values), Keep.VALUES)


def _cut_state(
    entry: StateEntry, shape: tuple[int, ...], run: Run, region: Region, store: TensorStore
) -> StateEntry:
    """A state's values are kept only where it is new. So it is followed by its copy's digest."""
    if entry.part is None or (shape == region.shape and region.is_whole):
        return entry
    part = entry.part
    if part.has_values and part.region.shape == shape:
        part = _cut(part, run, region, store)
    return StateEntry(norm=entry.norm, part=part, copys_digest=entry.part.digest)


def _without(began: StepBegan, copy_names: Iterable[str]) -> StepBegan:
    """Copies that a wrapper keeps as parameters are none of the model's."""
    names = set(copy_names)

    def others(by_name: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in by_name.items() if name not in names}

    # A script clears the model's gradients once it has handed them to the copies.
    passes = began.passes
    if passes and passes[-1].is_cleared:
        passes = [replace(forward, is_cleared=False) for forward in passes]
    return replace(
        began,
        passes=passes,
        working=[others(reading) for reading in began.working],
        first_names=others(began.first_names),
        with_gradient=began.with_gradient - names,
        initial_weights=others(began.initial_weights),
        left={},
    )
