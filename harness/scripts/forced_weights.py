"""The table through which a baseline's ranks find the command's weights."""

from collections import defaultdict
from pathlib import Path

import torch
from msgspec import Struct
from torch import Tensor

from harness.events import log
from harness.events.recording import Recording
from harness.events.records import Part
from harness.events.tensors import TensorStore
from harness.placing.pieces import Index
from harness.placing.placement import Placement
from harness.scripts.folder import RunFolder

NEVER_STEPPED = 0  # stands for the step, for a parameter that no optimizer holds


class Source(Struct, frozen=True):
    """One of the command's tensors. Its elements `here` go `there` in the baseline's."""

    parts: list[Part]
    here: Index | None = None  # None if it is the baseline's whole tensor as it stands
    there: Index | None = None


class Weights(Struct, frozen=True):
    """One of the baseline's tensors. What no source has is padding, and zero."""

    shape: tuple[int, ...]
    sources: list[Source]

    @classmethod
    def of(cls, parts: list[Part]) -> "Weights":
        return cls(parts[0].region.shape, [Source(parts)])

    def read(self, store: TensorStore) -> Tensor:
        first = self.sources[0]
        if first.here is None:
            return store.whole(first.parts)
        whole = torch.zeros(self.shape, dtype=first.parts[0].dtype, device="cpu")
        for source in reversed(self.sources):
            assert source.here is not None
            assert source.there is not None
            values = store.whole(source.parts).reshape(-1)[source.here.selector(store)]
            whole.view(-1)[source.there.selector(store)] = values.to(whole.dtype)
        return whole


_ByStep = dict[str, dict[int, Weights]]


class ForcedWeights(Struct):
    """By each name of a parameter, and then by the number of a step."""

    before: _ByStep
    after: _ByStep
    # By rank, the names in this table for the rank's own, if these are not the same.
    names: dict[int, dict[str, str]] = {}

    @classmethod
    def of(cls, run: Recording) -> "ForcedWeights":
        table = cls(before={}, after={})
        for step in run.steps:
            for by_name, weights in ((table.before, step.before), (table.after, step.after)):
                for name in weights:
                    by_name.setdefault(name, {})[step.number] = Weights.of(weights.parts(name))
        for step in run.steps:
            for name, first_name in step.first_names.items():
                if first_name not in table.before and first_name in step.working:
                    frozen = Weights.of(step.working.parts(first_name))
                    table.before[first_name] = {NEVER_STEPPED: frozen}
                table.before[name] = table.before.get(first_name, {})
        return table

    @classmethod
    def of_a_placement(cls, placement: Placement) -> "ForcedWeights":
        commands = cls.of(placement.command)
        names = {rank: dict(names) for rank, names in placement.baseline_names.items()}
        return cls(_placed(commands.before, placement), _placed(commands.after, placement), names)

    def write_to(self, folder: RunFolder, name: str) -> str:
        """Returns the path of its file."""
        folder.write(name, log.encode(self))
        return str(folder.path / name)

    @classmethod
    def read(cls, file: Path, rank: int) -> "ForcedWeights":
        """Under the names that this rank of the baseline uses."""
        table = log.decode(file.read_bytes(), cls)
        if not table.names:
            return table
        names = table.names.get(rank, {}).items()
        return cls(
            before={name: table.before[key] for name, key in names if key in table.before},
            after={name: table.after[key] for name, key in names if key in table.after},
        )


def _placed(commands: _ByStep, placement: Placement) -> _ByStep:
    by_source = defaultdict(list)
    for name, pieces in placement.pieces.items():
        for piece in pieces if commands.get(name) else ():
            by_source[piece.source].append((commands[name], piece))

    def at(step: int, by_step: dict[int, Weights]) -> list[Part]:
        """A tensor that sits a step out has the weights that its next step begins with."""
        number = min((number for number in by_step if number >= step), default=max(by_step))
        return by_step[number].sources[0].parts

    return {
        placement.source_names[source]: {
            step: Weights(source.shape, [Source(at(step, s), p.here, p.there) for s, p in found])
            for step in {step for by_step, _ in found for step in by_step}
        }
        for source, found in by_source.items()
    }
