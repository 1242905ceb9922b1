"""Cuts a baseline's recording into the command's tensors, as if one rank had held them all."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from harness.events.recording import Recording
from harness.events.records import Gradient, OptimizerStepped, Part, Parts, StateEntry, StepBegan
from harness.events.steps import Sharded, Step
from harness.events.tensors import Keep
from harness.judge.slices import Region, Slice
from harness.judge.verdict import CannotJudge
from harness.placing.held import Held
from harness.placing.pieces import Index, covered
from harness.placing.placement import ADVICE, Placement
from harness.placing.renaming import with_names


def translated(baseline: Recording, placement: Placement) -> Recording:
    """`baseline` has the placement's `baseline_names`, and the values of its gradients."""
    translation = _Translation(placement)
    return baseline.rewritten(
        event for step in baseline.steps for event in translation.events(step)
    )


class _Translation:
    def __init__(self, placement: Placement) -> None:
        self._placement, self._command = placement, placement.command
        names = placement.source_names
        self._sources = {
            name: [names[piece.source] for piece in pieces]
            for name, pieces in placement.pieces.items()
        }
        # By the baseline's name, the elements that the command lacks.
        self._padding: dict[str, Tensor] = {}
        indices: defaultdict[Held, list[Index]] = defaultdict(list)
        for piece in itertools.chain.from_iterable(placement.pieces.values()):
            indices[piece.source].append(piece.there)
        for source, name in names.items():
            if not (is_covered := covered(source, indices[source], placement.store)).all():
                self._padding[name] = ~is_covered

    def events(self, step: Step) -> Iterator[StepBegan | OptimizerStepped]:
        began = [
            replace(with_names(event, {}), working=[{}], first_names={}, buffers={})
            for event in step.began.values()
        ]
        stepped = [with_names(event, {}) for event in step.stepped]
        yield from (self._began(step, began[0]), *began[1:])
        yield from (self._stepped(step, stepped[0]), *stepped[1:])

    def _from(self, sources: Container[str]) -> list[str]:
        """The command's tensors that have a piece of one of these."""
        return [n for n, names in self._sources.items() if any(s in sources for s in names)]

    def _began(self, step: Step, empty: StepBegan) -> StepBegan:
        return replace(
            empty,
            working=[self._weights(step.working, self._commands(step.number))],
            first_names={name: name for name in self._from(step.first_names)},
            with_gradient=frozenset(self._from(step.with_gradient)),
            initial_weights=self._weights(step.initial, self._commands(1), is_sparse=True),
            loaded=frozenset(self._from(step.loaded)),
            altered=frozenset(self._from(step.altered)),
        )

    def _stepped(self, step: Step, empty: OptimizerStepped) -> OptimizerStepped:
        groups = {
            name: next(step.groups[s][0] for s in self._sources[name] if s in step.groups)
            for name in self._from(step.groups)
        }
        listed = list({id(group): group for group in groups.values()}.values())
        indices = {id(group): index for index, group in enumerate(listed)}
        stepped = {
            name: next(source for source in self._sources[name] if source in step.before)
            for name in self._from(step.before)
        }
        left = self._commands(step.number - 1, is_after=True)
        return replace(
            empty,
            groups=listed,
            group_of={name: indices[id(group)] for name, group in groups.items()},
            before=self._weights(step.before, self._commands(step.number)),
            after=self._weights(step.after, self._commands(step.number, is_after=True)),
            gradients=self._gradients(step),
            flat_norm_rounding=max(event.flat_norm_rounding for event in step.stepped),
            # Only whether the script resets it is asked of a baseline's state.
            state_before={n: _first(step.state_before(source)) for n, source in stepped.items()},
            state_after={n: _first(step.state_after(source)) for n, source in stepped.items()},
            changed=self._weights(step.changed, left, is_sparse=True),
        )

    def _commands(self, number: int, is_after: bool = False) -> Callable[[str], Tensor]:
        """Gives the command's weights at that step, or at the nearest one that has stepped them."""

        def weights(name: str) -> Tensor:
            if steps := [step for step in self._command.steps if name in step.before]:
                step = min(steps, key=lambda step: abs(step.number - number))
                return (step.after if is_after else step.before).whole(name)
            return next(s for s in self._command.steps if name in s.working).working.whole(name)

        return weights

    def _weights(
        self, tensors: Sharded, commands: Callable[[str], Tensor], is_sparse: bool = False
    ) -> Parts:
        """What the baseline lacks is as in the command, so that padding never differs.

        `is_sparse` says that only the slices that differ from the command's were recorded.
        """

        @functools.lru_cache(maxsize=4)
        def whole(source: str) -> Tensor | None:
            if source not in tensors:
                return None
            first = tensors.parts(source)[0]
            if is_sparse and not first.region.is_whole and first.dtype.is_floating_point:
                return tensors.laid_over(torch.full(first.region.shape, math.nan), source)
            return tensors.whole(source)

        parts: Parts = {}
        for name in self._from(tensors):
            recorded = [p for s in self._sources[name] if s in tensors for p in tensors.parts(s)]
            if all(part.has_values for part in recorded):
                rest = commands(name).to(recorded[0].dtype)
                values = self._joined(name, whole, into=rest.clone())
                if is_sparse:
                    values = torch.where(values.isnan(), rest, values)
                parts[name] = tensors.store.add(values, Keep.VALUES)
            else:
                region = Region.whole(self._placement.shapes[name])
                digest = "".join(part.digest for part in recorded)
                parts[name] = Part(region=region, digest=digest, dtype=recorded[0].dtype)
        return parts

    def _gradients(self, step: Step) -> dict[str, Gradient]:
        @functools.lru_cache(maxsize=4)
        def whole(source: str) -> Tensor | None:
            return step.gradient_values(source) if source in step.gradient_slices else None

        for source, is_padding in self._padding.items():
            gradient = whole(source)
            if gradient is not None and gradient.reshape(-1)[is_padding].nan_to_num().any():
                raise CannotJudge(
                    f"the baseline trains elements of {source} that the command lacks: "
                    f"pad both alike, or {ADVICE}"
                )
        gradients = {}
        for name in self._from(step.gradient_slices):
            sources = (step.gradient_slices.get(source, {}) for source in self._sources[name])
            slices = [gradient for by_rank in sources for gradient in by_rank.values()]
            zeros = torch.zeros(self._placement.shapes[name], dtype=slices[0].part.dtype)
            values = self._joined(name, whole, into=zeros)
            sketched = step.store.add_gradient(Slice.of(values), Keep.SKETCH)
            gradients[name] = replace(sketched, norm_rounding=max(s.norm_rounding for s in slices))
        return gradients

    def _joined(self, name: str, whole: Callable[[str], Tensor | None], into: Tensor) -> Tensor:
        store = self._placement.store
        for source, piece in zip(self._sources[name], self._placement.pieces[name], strict=True):
            if (values := whole(source)) is not None:
                taken = values.reshape(-1)[piece.there.selector(store)]
                into.view(-1)[piece.here.selector(store)] = taken.to(into.dtype)
        return into


def _first(by_rank: dict[int, dict[str, StateEntry]]) -> dict[str, StateEntry]:
    return next(iter(by_rank.values()))
