"""Gives a baseline the command's weights before each step, so that rounding never adds up."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from harness.engines.layouts import Layout
from harness.engines.reader import ModelReader
from harness.judge.slices import Slice
from harness.judge.tensors import identical, is_packed
from harness.scripts.blobs import Blobs, digest_of
from harness.scripts.folder import Forced
from harness.scripts.records import Parts, Record
from harness.scripts.watching.layouts import readable_layout
from harness.scripts.watching.live_tensors import Copies
from harness.scripts.watching.loads import Loads
from harness.scripts.watching.models import Model
from harness.scripts.watching.patching import Unreadable
from harness.scripts.watching.reading import StepReading

PATTERN_ELEMENTS = 65_537


class Forcing:
    def __init__(self, forced: Forced, blobs: Blobs) -> None:
        """`blobs` are this run's."""
        self._forced, self._blobs, self._own_blobs = forced, Blobs(forced.blobs), blobs
        self._digests: dict[str, str] = {}  # of the masters, as they were left
        self._first_jittered_step = min(forced.jitter, default=1)
        self._altered: set[str] = set()
        self._met: set[Model] = set()
        self._checked: set[Model] = set()  # since the latest step
        # Only the first run of a baseline reports its initial weights.
        self._initial_weights: Parts = {}
        self._loads = None if forced.jitter or forced.left else Loads()
        self._loaded: set[str] = set()

    def before_pass(self, model: Model, step: int) -> None:
        """Only a step's first training pass: a script may swap other weights in to evaluate."""
        is_new = model not in self._met
        is_due = torch.is_grad_enabled() and model not in self._checked and not self._forced.left
        if is_new or is_due:
            reader = readable_layout(model.root).reader
            altered = set(self._changed(model, reader))
            if is_new or altered:
                self._force(model, reader, step, None if is_new else altered)
            self._altered |= altered
            self._met.add(model)
            self._checked |= {model} if torch.is_grad_enabled() else set()

    def before_step(self, record: Record, layouts: Mapping[Model, Layout]) -> None:
        if record.opening:
            record.opening.altered, self._altered = self._altered, set()
            record.opening.initial_weights, self._initial_weights = self._initial_weights, {}
            record.opening.loaded, self._loaded = self._loaded, set()
        for model, layout in layouts.items():
            for name, held in self._changed(model, layout.reader).items():
                record.changed[name] = self._own_blobs.part_of(held, keep=bool(self._forced.left))

    def after_step(self, reading: StepReading) -> None:
        """Only what has been stepped: another optimizer's turn may be still to come."""
        self._checked.clear()
        for model, layout in reading.layouts.items():
            names = reading.names[model]
            if layout.shares_updates:
                names = {n for n, p in layout.reader.parameters.items() if p.requires_grad}
            step = reading.record.step + 1
            self._force(model, layout.reader, step, set(map(model.name_of, names)))
        if reading.record.step + 1 == self._first_jittered_step:
            frozen = {name for name, by_step in self._forced.weights.items() if 0 in by_step}
            for model in self._met:
                self._force(
                    model, readable_layout(model.root).reader, self._first_jittered_step, frozen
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
        loaded = self._loads.digests_in(model) if step == 1 and self._loads else None
        # Lookahead moves towards its own copy of the initial weights, which must be the command's.
        kept = Copies() if self._forced.left and step == 1 and names is None else None
        for name, copies in targets.items():
            if (whole := self._wanted(name, step, is_new=names is None)) is not None:
                if loaded is not None:
                    self._note_initial(name, copies[0], whole, loaded)
                if kept and not _holds(copies[0], whole):
                    copies.extend(kept.of(copies[0]))
                for target in copies:
                    _overwrite(name, target, whole)
        self._digests |= {
            name: _digest(held) for name, held in self._masters(model, reader, targets)
        }

    def _note_initial(
        self, name: str, held: Tensor | Slice, commands: Tensor, loaded: Mapping[str, str]
    ) -> None:
        self._initial_weights.pop(name, None)  # the script may have loaded them after a trial pass
        if not _holds(held, commands):
            part = self._initial_weights[name] = self._own_blobs.part_of(held, keep=True)
            if loaded.get(name) == part.digest:
                self._loaded.add(name)

    def _changed(self, model: Model, reader: ModelReader) -> dict[str, Tensor | Slice]:
        """The masters that are no longer as they were left."""
        masters = self._masters(model, reader, self._digests)
        return {name: held for name, held in masters if _digest(held) != self._digests[name]}

    def _masters(
        self, model: Model, reader: ModelReader, names: Collection[str]
    ) -> Iterator[tuple[str, Tensor | Slice]]:
        for wrapped_name, held in reader.masters().items():
            name = model.name_of(wrapped_name)
            if name in names and max(self._forced.weights.get(name) or [0]) > 0:
                yield name, held

    def _wanted(self, name: str, step: int, is_new: bool) -> Tensor | None:
        """What the command next steps from. Step 0 has those that it never steps."""
        if self._forced.left and not is_new:
            parts = self._forced.left.get(name, {}).get(step - 1)
            return self._blobs.whole(parts) if parts else None
        by_step = self._forced.weights.get(name, {})
        number = min((n for n in by_step if n >= step), default=0)
        if number not in by_step or (number == 0 and step not in (1, self._first_jittered_step)):
            return None
        whole, jitter = self._blobs.whole(by_step[number]), self._forced.jitter.get(step)
        if not jitter or not whole.is_floating_point() or (number == 0 and is_packed(whole)):
            return whole
        # A move that is no power of two gets another direction, which its opposite shares.
        shift = number * 7919 + round(1024 * math.frexp(abs(jitter))[0]) - 512
        shares = _pattern().roll(shift).repeat(-(-whole.numel() // PATTERN_ELEMENTS))
        shares = shares[: whole.numel()].view(whole.shape)
        return torch.addcmul(whole, whole, shares, value=jitter)


def _digest(held: Tensor | Slice) -> str:
    return digest_of(Slice.of(held).values)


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
    return any(identical(ours.to(dtype), theirs.to(dtype)) for dtype in dtypes)


def _overwrite(name: str, target: Tensor | Slice, whole: Tensor) -> None:
    """Through `data`, so that a graph that is still needed takes no offence."""
    shape = target.region.shape if isinstance(target, Slice) else tuple(target.shape)
    if shape != tuple(whole.shape):
        raise Unreadable(f"{name} has the shape {shape}, and in the command {tuple(whole.shape)}")
    if isinstance(target, Slice):
        target.values.data.copy_(target.region.of(whole))
    else:
        target.data.copy_(whole)
