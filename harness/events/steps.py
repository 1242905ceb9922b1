"""The events of all ranks, put together. These are what checkers are fed."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from harness import topology
from harness.events.decided_groups import decided_groups
from harness.events.records import (
    ForwardPass,
    Gradient,
    OptimizerStepped,
    ParamGroup,
    Part,
    Parts,
    Process,
    Samples,
    StateEntry,
    StateRead,
    StepBegan,
)
from harness.events.sample_readers import SampleReaders, in_turns
from harness.events.samples import Match
from harness.events.tensors import TensorStore
from harness.judge.slices import Region
from harness.judge.tensors import identical
from harness.judge.trace import Moment

TF32_EPS = 2.0**-10
# Tensor-parallel ranks each compute a shared tensor's gradient, and kernels need not repeat.
TENSOR_PARALLEL_ROUNDINGS = 16


class Sharded:
    """Named tensors as the ranks hold them. Iterating over it gives their names."""

    def __init__(self, parts_by_rank: Iterable[tuple[int, Parts]], store: TensorStore) -> None:
        self.store = store
        self.by_rank: dict[int, Parts] = {}
        for rank, parts in parts_by_rank:
            self.by_rank.setdefault(rank, {}).update(parts)
        #: By name and then by slice, the ranks that hold that slice.
        self.replicas: dict[str, dict[Region, list[int]]] = topology.replicas(
            (rank, {name: part.region for name, part in parts.items()})
            for rank, parts in self.by_rank.items()
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.replicas)

    def __len__(self) -> int:
        return len(self.replicas)

    def __contains__(self, name: object) -> bool:
        return name in self.replicas

    def ranks(self, name: str) -> list[int]:
        """Those that hold any of it."""
        return [rank for ranks in self.replicas.get(name, {}).values() for rank in ranks]

    def parts(self, name: str) -> list[Part]:
        """Its slices, each as the first rank that holds it has it."""
        return [self.by_rank[ranks[0]][name] for ranks in self.replicas[name].values()]

    def digests(self, name: str) -> dict[Region, str]:
        return {part.region: part.digest for part in self.parts(name)}

    def is_split(self, name: str) -> bool:
        return len(self.replicas[name]) > 1

    def unequal_replicas(self, name: str) -> list[tuple[int, int]]:
        """Each rank whose slice has other bits than the first replica's, with that first rank."""
        return [
            (rank, first)
            for first, *others in self.replicas.get(name, {}).values()
            for rank in others
            if self.by_rank[rank][name].digest != self.by_rank[first][name].digest
        ]

    def whole(self, name: str) -> Tensor:
        return self.store.whole(self.parts(name))

    def laid_over(self, whole: Tensor, name: str) -> Tensor:
        """For a tensor of which only the slices that differ from `whole` were recorded."""
        parts = self.parts(name)
        result = whole.to(parts[0].dtype, copy=True)
        for part in parts:
            part.region.put(result, self.store.values(part))
        return result

    def equals(self, other: "Sharded", name: str) -> bool:
        """Whether a tensor has the same values in both, however each has sharded it."""
        if self.digests(name) == other.digests(name):
            return True
        return identical(self.whole(name), other.whole(name))


@dataclass(frozen=True)
class State:
    """The training state at one moment. `check` and `compare` both give this event.

    Only digests are sure to be there: in `check`, tensors never leave their ranks.
    """

    moment: Moment
    weights: Sharded  # the master weights
    # Whatever else replicas must hold alike, by a name such as "moments" or "loss scale".
    others: Mapping[str, Sharded] = field(default_factory=dict)

    @classmethod
    def of(cls, reads: Sequence[StateRead]) -> "State":
        store = TensorStore()
        kinds = dict.fromkeys(kind for read in reads for kind in read.others)
        return cls(
            moment=Moment(reads[0].step, reads[0].situation),
            weights=Sharded(((read.rank, read.weights) for read in reads), store),
            others={
                kind: Sharded(((read.rank, read.others.get(kind, {})) for read in reads), store)
                for kind in kinds
            },
        )


class WholeGradient(NamedTuple):
    """What is known of a parameter's gradient, over all its slices."""

    sketch: Tensor
    norm: float | None  # None if ranks hold terms of a sum, whose norms do not add up
    total: float  # the sum of its elements
    elements: int


@dataclass(frozen=True, eq=False)
class Step:
    """One optimizer step on all ranks, with the passes that led up to it."""

    number: int  # from 1, and on through the launches of a command
    began: Mapping[int, StepBegan]  # by rank, in order
    stepped: Sequence[OptimizerStepped]  # for each rank, one for each optimizer
    store: TensorStore
    # Parameters whose gradient differs by rank because the optimizer itself averages it.
    averaged: frozenset[str] = frozenset()
    # Tensors that the script itself has cut out of the baseline's, or joined from several.
    placed: frozenset[str] = frozenset()

    # Where the step stands in the run.

    @property
    def ranks(self) -> list[int]:
        return list(self.began)

    @property
    def first(self) -> StepBegan:
        """The lowest rank's, for what all ranks have alike."""
        return next(iter(self.began.values()))

    @property
    def process(self) -> Process:
        return self.first.process

    @functools.cached_property
    def topology(self) -> topology.Topology:
        return topology.Topology(decided_groups(self.began, self.read_the_same))

    @property
    def data_ranks(self) -> list[int]:
        """One rank for each index on the data axis."""
        return self.topology.data_ranks

    @property
    def resumes(self) -> bool:
        """Whether it is the first of a later launch, or of a new optimizer."""
        return 1 < self.first.step == self.process.first_step

    @property
    def moment(self) -> Moment:
        return Moment(self.number, "resuming" if self.resumes else "training")

    @functools.cached_property
    def skipping_ranks(self) -> list[int]:
        """Those on which a loss scaler skipped every optimizer."""
        stepping = {event.rank for event in self.stepped if not event.is_skipped}
        return [rank for rank in self.began if rank not in stepping]

    @property
    def is_skipped(self) -> bool:
        return len(self.skipping_ranks) == len(self.began)

    @functools.cached_property
    def eps(self) -> float:
        """Of the coarsest format that has been computed in."""
        processes = [began.process for began in self.began.values()]
        eps = max(torch.finfo(dtype).eps for process in processes for dtype in process.dtypes)
        if any(process.uses_tf32 for process in processes):
            return max(eps, TF32_EPS)
        return eps

    @property
    def losses(self) -> dict[int, list[float]]:
        """By rank, the scalars that its backward passes began at. Early stages have none."""
        return {rank: began.losses for rank, began in self.began.items() if began.losses}

    # Its weights.

    @functools.cached_property
    def first_names(self) -> dict[str, str]:
        """By each name of a parameter on any rank, its first. Tied parameters have several."""
        lowest_rank_last = reversed(list(self.began.values()))
        names = {name: "" for began in self.began.values() for name in began.first_names}
        return names | {n: f for began in lowest_rank_last for n, f in began.first_names.items()}

    @functools.cached_property
    def with_gradient(self) -> frozenset[str]:
        return frozenset().union(*(began.with_gradient for began in self.began.values()))

    @property
    def loaded(self) -> frozenset[str]:
        """Those of `initial` that came through `load_state_dict`."""
        return frozenset().union(*(began.loaded for began in self.began.values()))

    @property
    def altered(self) -> frozenset[str]:
        """A baseline's parameters that its script changed since the last step."""
        return frozenset().union(*(began.altered for began in self.began.values()))

    @functools.cached_property
    def before(self) -> Sharded:
        """The master weights of the optimizers that took part, as the step began."""
        return Sharded(((event.rank, event.before) for event in self.stepped), self.store)

    @functools.cached_property
    def after(self) -> Sharded:
        return Sharded(((event.rank, event.after) for event in self.stepped), self.store)

    @functools.cached_property
    def working_readings(self) -> list[Sharded]:
        """The weights that its first passes computed with, under each of their names."""
        readings = max(len(began.working) for began in self.began.values())
        return [
            Sharded(
                ((rank, began.working[: index + 1][-1]) for rank, began in self.began.items()),
                self.store,
            )
            for index in range(readings)
        ]

    @property
    def working(self) -> Sharded:
        """The last reading. The values of trained weights are not kept after the first step."""
        return self.working_readings[-1]

    @functools.cached_property
    def initial(self) -> Sharded:
        by_rank = ((rank, began.initial_weights) for rank, began in self.began.items())
        return Sharded(by_rank, self.store)

    @functools.cached_property
    def changed(self) -> Sharded:
        """A baseline's weights that are no longer those that it was given."""
        return Sharded(((event.rank, event.changed) for event in self.stepped), self.store)

    # Its optimizers.

    @functools.cached_property
    def groups(self) -> dict[str, list[ParamGroup]]:
        """For each parameter that was stepped, its group on each rank that stepped it."""
        found: dict[str, list[ParamGroup]] = {}
        for event in self.stepped:
            for name, index in event.group_of.items():
                found.setdefault(name, []).append(event.groups[index])
        return found

    def state_before(self, name: str) -> dict[int, dict[str, StateEntry]]:
        """The optimizer's state of a parameter, on each rank that holds any of its weights."""
        return {event.rank: event.state_before.get(name, {}) for event in self._holding[name]}

    def state_after(self, name: str) -> dict[int, dict[str, StateEntry]]:
        return {event.rank: event.state_after.get(name, {}) for event in self._holding[name]}

    @functools.cached_property
    def _holding(self) -> dict[str, list[OptimizerStepped]]:
        found: defaultdict[str, list[OptimizerStepped]] = defaultdict(list)
        for event in self.stepped:
            for name in event.before:
                found[name].append(event)
        return found

    # Its gradients.

    @functools.cached_property
    def gradient_slices(self) -> dict[str, dict[int, Gradient]]:
        """By parameter, and then by rank."""
        found: dict[str, dict[int, Gradient]] = {}
        for event in self.stepped:
            for name, gradient in event.gradients.items():
                found.setdefault(name, {})[event.rank] = gradient
        return found

    @functools.cached_property
    def gradients(self) -> Sharded:
        by_rank = (
            (event.rank, {name: gradient.part for name, gradient in event.gradients.items()})
            for event in self.stepped
        )
        return Sharded(by_rank, self.store)

    @property
    def clip_factors(self) -> dict[int, float]:
        """By rank, if clipping was seen. A factor of 1 means a norm below the threshold."""
        return {event.rank: event.clip_factor for event in self.stepped if event.clip_factor}

    def has_unseen_gradient(self, name: str) -> bool:
        """Whether it is stepped with a gradient that could not be found."""
        return any(group.optimizer.gradients == "unseen" for group in self.groups.get(name, ()))

    def is_unfinished(self, name: str) -> bool:
        """Whether its launch ended before it showed what the step made of it."""
        return any(group.is_unfinished for group in self.groups.get(name, ()))

    def is_partial(self, name: str) -> bool:
        """Whether some ranks each hold one term of its gradient."""
        return any(gradient.is_partial for gradient in self.gradient_slices[name].values())

    def gradient(self, name: str) -> WholeGradient | None:
        if name not in self.gradient_slices:
            return None
        terms, divisor = self._gradient_terms(name)
        sketch = self.store.sketch([term.part for term in terms])
        are_slices = divisor == 1 and not self.is_partial(name)
        return WholeGradient(
            sketch=sketch if divisor == 1 else sketch / divisor,
            norm=math.hypot(*(term.norm for term in terms)) if are_slices else None,
            total=sum(term.total for term in terms) / divisor,
            elements=math.prod(terms[0].part.region.shape),
        )

    def gradient_values(self, name: str) -> Tensor:
        """They are kept only for small tensors, and for those in `to_replay_whole`."""
        terms, divisor = self._gradient_terms(name)
        whole = self.store.summed([term.part for term in terms])
        return whole if divisor == 1 else whole / divisor

    def _gradient_terms(self, name: str) -> tuple[list[Gradient], int]:
        """The gradient is the sum of these, divided by that number."""
        by_rank = self.gradient_slices[name]
        if name in self.averaged:
            return list(by_rank.values()), len(by_rank)
        firsts = [ranks[0] for ranks in self.gradients.replicas[name].values()]
        terms = (rank for first in firsts for rank in by_rank[first].summed_over or [first])
        ranks = [rank for rank in terms if rank in by_rank]
        return [by_rank[rank] for rank in ranks], 1

    # Its samples.

    @functools.cached_property
    def _readers(self) -> SampleReaders:
        passes = {rank: began.passes for rank, began in self.began.items()}
        return SampleReaders(passes, self.topology)

    def readers(self, rank: int) -> list[int]:
        """The ranks that feed this one's data-parallel replica, each with a part of its samples."""
        return self._readers.of(rank)

    def micro_batches(self, rank: int, cleared_too: bool = False) -> list[ForwardPass]:
        """Those of the rank's data-parallel replica. One whose gradient was cleared is left out."""
        return self._readers.micro_batches(self.readers(rank), cleared_too)

    def all_micro_batches(self, cleared_too: bool = False) -> list[tuple[int, ForwardPass]]:
        """Each with its rank, in the order in which one process would have read their samples."""
        return in_turns({rank: self.micro_batches(rank, cleared_too) for rank in self.data_ranks})

    def samples(self, cleared_too: bool = False) -> list[Samples]:
        passes = self.all_micro_batches(cleared_too)
        return [forward.samples for _, forward in passes if forward.samples]

    def match(self, other: "Step") -> Match:
        """By the way of reading the two steps' passes under which they share the most samples."""
        # A pass whose gradient was cleared may have been a trial, or a lost micro-batch.
        with_cleared = self._readers.match(other._readers, cleared_too=True)
        if with_cleared.is_same or len(self.samples(cleared_too=True)) == len(self.samples()):
            return with_cleared
        return self._readers.match(other._readers, cleared_too=False)

    def read_the_same(self, rank: int, other_rank: int) -> bool:
        """Whether two ranks gave their models the same inputs, bit for bit."""

        def inputs_of(rank: int) -> list[str]:
            passes = self.began[rank].passes
            return sorted(p.digest for p in passes if p.digest and not p.is_cleared)

        return bool(inputs_of(rank)) and inputs_of(rank) == inputs_of(other_rank)


@dataclass(frozen=True)
class Ended:
    """The last event of a command."""

    was_stopped: bool = False  # after its steps; otherwise it came to its own end
    saved_files: tuple[str, ...] = ()
    unreached: str = ""  # a program that follows the launch which was stopped
    unreached_trains: bool = False  # it is the same script again, or looks like a training
