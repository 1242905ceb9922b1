"""Gives a baseline the command's weights before each step, so that rounding never adds up.

They are put in straight after each step, as the next pass may come from anywhere. If the script
then changes them, as a projection does, they are put in once more before that pass.
"""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from harness.emulated import races
from harness.engines.layouts import Layout, Unreadable, layout_of
from harness.engines.reader import ModelReader
from harness.events.records import Parts, StepBegan
from harness.events.tensors import Keep, TensorStore, digest_of
from harness.judge.slices import Slice, local, plain
from harness.judge.tensors import identical, is_packed
from harness.scripts.folder import Forced, RunFolder
from harness.scripts.forced_weights import NEVER_STEPPED, ForcedWeights
from harness.scripts.watching import environment
from harness.scripts.watching.copies import ExactCopies
from harness.scripts.watching.models import Model
from harness.scripts.watching.patching import around

PATTERN_ELEMENTS = 65_537  # a prime, so that the jitter of a matrix's rows does not repeat


class Forcing:
    def __init__(self, forced: Forced, store: TensorStore) -> None:
        self._forced, self._store = forced, store
        self._commands_store = TensorStore(RunFolder(Path(forced.table).parent).tensors)
        self._digests: dict[str, str] = {}  # of the master weights, as they were left
        self._met: set[Model] = set()
        self._checked: set[Model] = set()  # since the latest step
        # What is found on the way goes into the next `StepBegan`.
        self._altered: set[str] = set()
        self._initial_weights: Parts = {}
        self._loaded: set[str] = set()
        is_a_plain_run = not (forced.jitter or forced.shows_changes_between_steps)
        self._loads = _Loads() if is_a_plain_run else None

    @functools.cached_property
    def _table(self) -> ForcedWeights:
        """It is read at the first pass, as a spawned process does not know its rank before."""
        return ForcedWeights.read(Path(self._forced.table), environment.rank())

    @functools.cached_property
    def _stepped(self) -> set[str]:
        return {name for name, by_step in self._table.before.items() if any(by_step)}

    def before_pass(self, model: Model, step: int) -> None:
        """Only a step's first training pass counts: a script may swap weights in to evaluate."""
        is_training = torch.is_grad_enabled()
        if model not in self._met:
            self._met.add(model)
            reader = layout_of(model.root).reader
            self._altered.update(self._changed(model, reader))
            self._force(model, reader, step, names=None)
        elif is_training and model not in self._checked:
            reader = layout_of(model.root).reader
            if not self._forced.shows_changes_between_steps:
                altered = set(self._changed(model, reader))
                self._altered |= altered
                self._force(model, reader, step, altered)
        if is_training:
            self._checked.add(model)

    def add_findings(self, began: StepBegan) -> StepBegan:
        began = replace(
            began,
            altered=frozenset(self._altered),
            initial_weights=self._initial_weights,
            loaded=frozenset(self._loaded),
        )
        self._altered, self._initial_weights, self._loaded = set(), {}, set()
        return began

    def changed_weights(self, layouts: Mapping[Model, Layout]) -> Parts:
        """As a step begins: those that are no longer what they were given."""
        keep = Keep.VALUES if self._forced.shows_changes_between_steps else Keep.DIGEST
        return {
            name: self._store.add(held, keep)
            for model, layout in layouts.items()
            for name, held in self._changed(model, layout.reader).items()
        }

    def after_step(
        self, layouts: Mapping[Model, Layout], stepped: Mapping[Model, set[str]], step: int
    ) -> None:
        """Only what has been stepped is replaced: another optimizer's turn may be still to come."""
        self._checked.clear()
        for model, layout in layouts.items():
            names = stepped[model]
            if layout.shares_updates:
                names = {name for name, p in layout.reader.parameters.items() if p.requires_grad}
            self._force(model, layout.reader, step + 1, set(map(model.name_of, names)))
        if self._forced.jitter and step + 1 == self._forced.first_jittered_step:
            frozen = self._table.before.keys() - self._stepped
            for model in self._met:
                self._force(model, layout_of(model.root).reader, step + 1, frozen)

    def _force(
        self, model: Model, reader: ModelReader, step: int, names: Collection[str] | None
    ) -> None:
        """Without `names`, the model is new, and all of its weights are replaced."""
        if names is not None and not names:
            return
        targets = _copies_by_name(model, reader, names)
        loaded = self._loads.digests_in(model) if step == 1 and self._loads else None
        # Lookahead moves towards its own copy of the initial weights, which must be the command's.
        is_the_start = step == 1 and names is None
        others = (
            ExactCopies() if is_the_start and self._forced.shows_changes_between_steps else None
        )
        for name, copies in targets.items():
            whole = self._commands_weights(name, step, is_new=names is None)
            # The supervisor sees other shapes in the recording, and then places the tensors.
            if whole is None or any(_shape_of(copy) != whole.shape for copy in copies):
                continue
            if loaded is not None:
                self._note_initial(name, copies[0], whole, loaded)
            if others and not _holds(copies[0], whole):
                copies.extend(others.of(copies[0]))
            _overwrite(copies, whole)
        for name, held in self._masters(model, reader).items():
            if name in targets:
                _require_written(name, written=Slice.of(targets[name][0]), now=Slice.of(held))
                self._digests[name] = digest_of(Slice.of(held).values)

    def _note_initial(
        self, name: str, held: Tensor | Slice, commands: Tensor, loaded: Mapping[str, str]
    ) -> None:
        self._initial_weights.pop(name, None)  # the script may have loaded them after a trial pass
        if not _holds(held, commands):
            part = self._initial_weights[name] = self._store.add(held, Keep.VALUES)
            if loaded.get(name) == part.digest:
                self._loaded.add(name)

    def _changed(self, model: Model, reader: ModelReader) -> dict[str, Tensor | Slice]:
        return {
            name: held
            for name, held in self._masters(model, reader).items()
            if name in self._digests and digest_of(Slice.of(held).values) != self._digests[name]
        }

    def _masters(self, model: Model, reader: ModelReader) -> dict[str, Tensor | Slice]:
        """Of the parameters that the command steps."""
        masters = ((model.name_of(name), held) for name, held in reader.masters().items())
        return {name: held for name, held in masters if name in self._stepped}

    def _commands_weights(self, name: str, step: int, is_new: bool) -> Tensor | None:
        """Those that its next step begins with, from this step on."""
        if self._forced.shows_changes_between_steps and not is_new:
            left = self._table.after.get(name, {}).get(step - 1)
            return left.read(self._commands_store) if left else None
        by_step = self._table.before.get(name, {})
        first = self._forced.repeats_step or step
        number = min((number for number in by_step if number >= first), default=NEVER_STEPPED)
        is_frozen = number == NEVER_STEPPED
        if number not in by_step or (
            is_frozen and step not in (1, self._forced.first_jittered_step)
        ):
            return None
        whole = by_step[number].read(self._commands_store)
        is_jittered = self._forced.jitter and step >= self._forced.first_jittered_step
        if is_jittered and whole.is_floating_point() and not (is_frozen and is_packed(whole)):
            return _jittered(whole, self._forced.jitter, number)
        return whole


def _copies_by_name(
    model: Model, reader: ModelReader, names: Collection[str] | None
) -> dict[str, list[Tensor | Slice]]:
    """Each parameter's master weights, and then its working weights."""
    copies: dict[str, list[Tensor | Slice]] = {}
    for held in (reader.masters(), reader.working_weights()):
        first_names: dict[int, str] = {}
        for wrapped_name, target in held.items():
            name = first_names.setdefault(id(target), model.name_of(wrapped_name))
            if names is None or name in names:
                copies.setdefault(name, []).append(target)
    return copies


def _jittered(whole: Tensor, jitter: float, step: int) -> Tensor:
    """The direction depends on the step and on the size of the jitter, but not on its sign."""
    shift = step * 7919 + round(1024 * math.frexp(abs(jitter))[0]) - 512
    shares = _pattern(shift).repeat(math.ceil(whole.numel() / PATTERN_ELEMENTS))
    return torch.addcmul(whole, whole, shares[: whole.numel()].view(whole.shape), value=jitter)


@functools.lru_cache(maxsize=4)
def _pattern(shift: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    empty = torch.empty(PATTERN_ELEMENTS, dtype=torch.float32, device="cpu")
    return empty.uniform_(-1, 1, generator=generator).roll(shift)


def _holds(target: Tensor | Slice, whole: Tensor) -> bool:
    """Whether it has these values, or had before one of the two was rounded to 16 bits."""
    region, values, _ = Slice.of(target)
    ours, theirs = values.cpu(), region.of(whole)
    dtypes = (ours.dtype, torch.bfloat16, torch.float16)
    return any(identical(ours.to(dtype), theirs.to(dtype)) for dtype in dtypes)


def _shape_of(target: Tensor | Slice) -> tuple[int, ...]:
    return target.region.shape if isinstance(target, Slice) else tuple(target.shape)


def _overwrite(targets: list[Tensor | Slice], whole: Tensor) -> None:
    """Through `data`, so that autograd does not refuse a graph that is still needed."""
    written = set()
    for target in targets:
        memory = (target.values if isinstance(target, Slice) else target).data
        place = memory.data_ptr(), memory.nbytes
        if place not in written:  # in fp32, the masters often are the working weights
            memory.copy_(target.region.of(whole) if isinstance(target, Slice) else whole)
            written.add(place)


def _require_written(name: str, written: Slice, now: Slice) -> None:
    """A reader gives a shard flat, which makes a copy of one that is not contiguous."""
    is_a_copy = written.values.data_ptr() != now.values.data_ptr()
    if is_a_copy and written.region == now.region and not identical(written.values, now.values):
        raise Unreadable(
            f"its shard of {name} cannot be given the command's weights, as it is not contiguous: "
            "call `.contiguous()` on it, or use another baseline"
        )


class _Loads:
    """Notes which weights come from `load_state_dict`.

    It keeps their digests, since a script may draw a layer anew after it has loaded it.
    """

    def __init__(self) -> None:
        self._digests = weakref.WeakKeyDictionary[nn.Module, dict[str, str]]()

        @around(nn.Module, "_load_from_state_dict")
        def load(
            original: Callable[..., None],
            module: nn.Module,
            state: Mapping[str, Tensor],
            prefix: str,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            original(module, state, prefix, *args, **kwargs)
            for name, weights in module._parameters.items():
                if weights is not None and prefix + name in state and not weights.is_meta:
                    with races.unwatched():
                        digest = digest_of(plain(local(weights)))
                    self._digests.setdefault(module, {})[name] = digest

    def digests_in(self, model: Model) -> dict[str, str]:
        """By the name of each parameter that was loaded, its digest then."""
        return {
            model.name_of(f"{path}.{name}".lstrip(".")): digest
            for path, module in model.root.named_modules()
            for name, digest in self._digests.get(module, {}).items()
        }
