"""Gives a baseline the command's weights before each step, so that rounding never adds up."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from harness.engines.reader import ModelReader
from harness.judge.slices import Slice
from harness.scripts.blobs import Blobs, digest_of
from harness.scripts.folder import Forced
from harness.scripts.records import Record
from harness.scripts.watching.layouts import Layout, layout_of
from harness.scripts.watching.models import Model
from harness.scripts.watching.patching import Unreadable
from harness.scripts.watching.reading import StepReading

PATTERN_ELEMENTS = 65_537


class Forcing:
    def __init__(self, forced: Forced) -> None:
        self._forced, self._blobs = forced, Blobs(forced.blobs)
        self._digests: dict[str, str] = {}  # of the masters, as they were left
        self._started_otherwise: set[str] = set()
        self._altered: set[str] = set()
        self._met: set[Model] = set()
        self._checked: set[Model] = set()  # since the latest step

    def before_pass(self, model: Model, step: int) -> None:
        """Only a step's first training pass: a script may swap other weights in to evaluate."""
        is_new = model not in self._met
        if is_new or (torch.is_grad_enabled() and model not in self._checked):
            reader = layout_of(model.root).reader
            altered = self._changed(model, reader)
            if is_new or altered:
                self._force(model, reader, step, None if is_new else altered)
            self._altered |= altered
            self._met.add(model)
            self._checked |= {model} if torch.is_grad_enabled() else set()

    def before_step(self, record: Record, layouts: Mapping[Model, Layout]) -> None:
        if record.opening:
            record.opening.altered, self._altered = self._altered, set()
            record.opening.started_otherwise = self._started_otherwise
            record.is_unforced = any(self._changed(m, own.reader) for m, own in layouts.items())

    def after_step(self, reading: StepReading) -> None:
        """Only what has been stepped: another optimizer's turn may be still to come."""
        self._checked.clear()
        for model, layout in reading.layouts.items():
            names = reading.names[model]
            if layout.wrapper is not None or layout.engine == "ZeroRedundancyOptimizer":
                names = {n for n, p in layout.reader.parameters.items() if p.requires_grad}
            self._force(
                model, layout.reader, reading.record.step + 1, set(map(model.name_of, names))
            )

    def _force(
        self, model: Model, reader: ModelReader, step: int, names: Collection[str] | None
    ) -> None:
        """Without `names`, all of the model's."""
        targets: dict[str, list[Tensor | Slice]] = {}
        for held in (reader.masters(), reader.working_weights()):
            first_names: dict[int, str] = {}
            for wrapped_name, target in held.items():
                name = first_names.setdefault(id(target), model.name_of(wrapped_name))
                if names is None or name in names:
                    targets.setdefault(name, []).append(target)
        for name, own in targets.items():
            if (whole := self._wanted(name, step)) is not None:
                if step == 1 and not self._forced.jitter and not _holds(own[0], whole):
                    self._started_otherwise.add(name)
                for target in own:
                    _overwrite(name, target, whole)
        self._digests |= dict(self._masters(model, reader, targets))

    def _changed(self, model: Model, reader: ModelReader) -> set[str]:
        """The masters that are no longer as they were left."""
        masters = self._masters(model, reader, self._digests)
        return {name for name, digest in masters if digest != self._digests[name]}

    def _masters(
        self, model: Model, reader: ModelReader, names: Collection[str]
    ) -> Iterator[tuple[str, str]]:
        for wrapped_name, held in reader.masters().items():
            name = model.name_of(wrapped_name)
            if name in names and max(self._forced.weights.get(name) or [0]) > 0:
                yield name, digest_of(Slice.of(held).values)

    def _wanted(self, name: str, step: int) -> Tensor | None:
        """What the command next steps from. Step 0 has those that it never steps."""
        by_step = self._forced.weights.get(name, {})
        number = min((n for n in by_step if n >= step), default=1 - step)
        if number not in by_step:
            return None
        whole = self._blobs.whole(by_step[number])
        if not self._forced.jitter or not whole.is_floating_point():
            return whole
        # A move that is no power of two gets another direction, which its opposite shares.
        shift = number * 7919 + round(1024 * math.frexp(abs(self._forced.jitter))[0]) - 512
        shares = _pattern().roll(shift).repeat(-(-whole.numel() // PATTERN_ELEMENTS))
        shares = shares[: whole.numel()].view(whole.shape)
        return torch.addcmul(whole, whole, shares, value=self._forced.jitter)


@functools.cache
def _pattern() -> Tensor:
    own_stream = torch.Generator().manual_seed(0)
    empty = torch.empty(PATTERN_ELEMENTS, dtype=torch.float32, device="cpu")
    return empty.uniform_(-1, 1, generator=own_stream)


def _holds(target: Tensor | Slice, whole: Tensor) -> bool:
    """Or held, before one of the two was rounded to 16 bits."""
    region, values, _ = Slice.of(target)
    if region.shape != whole.shape:
        return False
    ours, theirs = values.cpu(), region.of(whole)
    dtypes = (ours.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(ours.to(dtype), theirs.to(dtype)) for dtype in dtypes)


def _overwrite(name: str, target: Tensor | Slice, whole: Tensor) -> None:
    """Through `data`, so that a graph that is still needed takes no offence."""
    shape = target.region.shape if isinstance(target, Slice) else tuple(target.shape)
    if shape != tuple(whole.shape):
        raise Unreadable(f"{name} has the shape {shape}, and in the command {tuple(whole.shape)}")
    if isinstance(target, Slice):
        target.values.data.copy_(target.region.of(whole))
    else:
        target.data.copy_(whole)
