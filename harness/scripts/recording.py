"""One run of a command: its ranks' records, put together step by step."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.judge.slices import Region
from harness.judge.tensors import identical
from harness.judge.verdict import CannotJudge
from harness.scripts.blobs import Blobs
from harness.scripts.folder import RunFolder
from harness.scripts.records import Opening, Part, Parts, Pass, Process, Record

TF32_EPS = 2.0**-10


class Holding(NamedTuple):
    rank: int
    part: Part


class Spread:
    """One kind of tensor at one step, as the ranks held it."""

    def __init__(self, by_rank: Iterable[tuple[int, Parts]], blobs: Blobs) -> None:
        self.blobs = blobs
        self.of: dict[str, dict[Region, list[Holding]]] = {}
        for rank, parts in by_rank:
            for name, part in parts.items():
                self.of.setdefault(name, {}).setdefault(part.region, []).append(Holding(rank, part))

    def __contains__(self, name: str) -> bool:
        return name in self.of

    def parts(self, name: str) -> list[Part]:
        """Of the first rank that holds each."""
        return [holders[0].part for holders in self.of[name].values()]

    def ranks(self, name: str) -> list[int]:
        return [each.rank for holders in self.of.get(name, {}).values() for each in holders]

    def whole(self, name: str) -> Tensor:
        return self.blobs.whole(self.parts(name))

    def laid_over(self, whole: Tensor, name: str) -> Tensor:
        """For a tensor of which only the slices that differ from `whole` were recorded."""
        parts = self.parts(name)
        result = whole.to(parts[0].dtype, copy=True)
        for part in parts:
            part.region.put(result, self.blobs.values(part))
        return result

    def is_as_in(self, other: "Spread", name: str) -> bool:
        if set(self.parts(name)) == set(other.parts(name)):
            return True
        return identical(self.whole(name), other.whole(name))


class Step:
    def __init__(self, number: int, ranks: dict[int, Record], blobs: Blobs) -> None:
        self.number, self.ranks, self.blobs = number, dict(sorted(ranks.items())), blobs
        self.openings: dict[int, Opening] = {
            r: o.opening for r, o in self.ranks.items() if o.opening
        }
        self.opening = next(iter(self.openings.values()))
        self.is_skipped = all(record.is_skipped for record in ranks.values())
        self.before, self.after = self._spread(lambda r: r.before), self._spread(lambda r: r.after)
        self.gradients = self._spread(lambda record: record.gradients)
        self.changed = self._spread(lambda record: record.changed)
        initial = ((rank, opening.initial_weights) for rank, opening in self.openings.items())
        self.initial = Spread(initial, blobs)
        self.working = [
            Spread(((rank, own.working[index]) for rank, own in self.openings.items()), blobs)
            for index in range(len(self.opening.working))
        ]
        # By the name of each parameter that an optimizer stepped, the first rank that did.
        self.stepped = {n: r for r in reversed(self.ranks.values()) for n in r.optimizers}
        self.averaged: set[str] = set()  # whose gradient the optimizer itself averages

    def _spread(self, kind: Callable[[Record], Parts]) -> Spread:
        return Spread(((rank, kind(record)) for rank, record in self.ranks.items()), self.blobs)

    @property
    def process(self) -> Process:
        return self.opening.process

    @property
    def resumes(self) -> bool:
        return 1 < next(iter(self.ranks.values())).step == self.process.first_step

    @property
    def starts_a_launch(self) -> bool:
        return self.resumes and self.process.is_new_launch

    @property
    def situation(self) -> str:
        return "resuming" if self.resumes else "training"

    @functools.cached_property
    def replicas(self) -> list[int]:
        """The first rank of each group that holds one copy of the model."""
        return [rank for rank, own in self.openings.items() if rank == own.process.alike_ranks[0]]

    def passes(self, rank: int, cleared_too: bool = False) -> list[Pass]:
        own = self.openings[rank].passes
        return [each for each in own if each.samples and (cleared_too or not each.is_cleared)]

    def all_passes(self, cleared_too: bool = False) -> list[tuple[int, Pass]]:
        """With their ranks, in the order in which one process would have read their samples."""
        numbered = (
            (index, rank, each)
            for rank in self.replicas
            for index, each in enumerate(self.passes(rank, cleared_too))
        )
        return [(rank, each) for _, rank, each in sorted(numbered, key=lambda n: n[:2])]

    def gradient(self, name: str) -> Tensor | None:
        if name not in self.gradients:
            return None
        holders = [each for own in self.gradients.of[name].values() for each in own]
        if name in self.averaged:
            return torch.stack([self.blobs.whole([each.part]) for each in holders]).mean(0)
        if holders[0].part.is_summand:
            return self.blobs.whole([h.part for h in holders if h.rank in self.process.alike_ranks])
        return self.gradients.whole(name)


class Recording:
    def __init__(self, folder: RunFolder, who: str) -> None:
        self.blobs, self.who = Blobs(folder.blobs), who
        self.was_ended = folder.is_finished()  # or else it ended by itself
        self.doubt, self.abandoned = "", 0
        self.steps: list[Step] = []
        by_step: defaultdict[int, dict[int, Record]] = defaultdict(dict)
        for record in folder.records():
            ranks = by_step[record.step]
            if record.rank in ranks and record.opening:
                raise CannotJudge(
                    f"{who} trains in several processes that are all rank {record.rank}"
                )
            ranks[record.rank] = (
                _merged(ranks[record.rank], record) if record.rank in ranks else record
            )
        for _, ranks in sorted(by_step.items()):
            step = Step(len(self.steps) + 1, ranks, self.blobs)
            if absent := set(range(step.process.ranks)) - ranks.keys():
                self.doubt = (
                    f"in {who}, rank {min(absent)} took no step {step.number} on this machine"
                )
                break
            if len({frozenset(own.first_names) for own in step.openings.values()}) > 1:
                raise CannotJudge(f"{who}'s ranks hold different layers: a pipeline cannot be read")
            self.steps.append(step)
        if not self.steps:
            raise CannotJudge(self.doubt)

    @property
    def taken(self) -> list[Step]:
        return [step for step in self.steps if not step.is_skipped]

    @property
    def processes(self) -> list[Process]:
        return [own.process for step in self.steps for own in step.openings.values()]

    @property
    def eps(self) -> float:
        """Of the coarsest format that it computes in."""
        epses = [torch.finfo(dtype).eps for own in self.processes for dtype in own.dtypes]
        return max([*epses, TF32_EPS * any(own.uses_tf32 for own in self.processes)])

    def successive(self) -> Iterator[tuple[Step, Step, str]]:
        """Each parameter's name, with two steps that follow each other for its optimizer."""
        latest: dict[str, Step] = {}
        for step in self.steps:
            yield from ((latest[name], step, name) for name in step.before.of if name in latest)
            latest |= dict.fromkeys(step.after.of, step)

    def weights(self) -> dict[str, dict[int, Sequence[Part]]]:
        """As `Forced` has them, under each name of a parameter."""
        found: defaultdict[str, dict[int, Sequence[Part]]] = defaultdict(dict)
        for step in self.steps:
            for name in step.before.of:
                found[name][step.number] = step.before.parts(name)
        for step in self.steps:
            for name, first in step.opening.first_names.items():
                if first not in found and first in step.working[-1]:
                    found[first][0] = step.working[-1].parts(first)
                found[name] = found[first]
        return dict(found)


def _merged(first: Record, later: Record) -> Record:
    """Of two optimizers in one step."""
    joined = {
        key: value | getattr(later, key)
        for key, value in vars(first).items()
        if isinstance(value, dict | set)
    }
    is_skipped = first.is_skipped and later.is_skipped
    return dataclasses.replace(
        first, **joined, is_skipped=is_skipped, strays=first.strays + later.strays
    )
