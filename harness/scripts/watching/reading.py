"""Reads one optimizer's step on this rank, through the readers of its models' layouts."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

from msgspec.structs import replace
from torch import Tensor

from harness.engines.layouts import Layout, Unreadable
from harness.engines.reader import Held, ModelReader, Span
from harness.engines.torch.readers.placements import ranks_along, region_of
from harness.events.records import (
    Gradient,
    Optimizer,
    OptimizerState,
    OptimizerStepped,
    ParamGroup,
    Parts,
    StateEntry,
    StepBegan,
    is_a_copy,
)
from harness.events.sketch import projection_of
from harness.events.tensors import Keep, TensorStore
from harness.judge.slices import Slice, local, plain
from harness.judge.tensors import norm, norm_rounding
from harness.scripts.folder import Plan
from harness.scripts.watching import environment
from harness.scripts.watching.models import Model
from harness.scripts.watching.optimizers import (
    collectives_so_far,
    describe,
    plain_number,
    settings_of,
    tensors_of,
)
from harness.scripts.watching.replay import ELEMENTWISE, Replay
from harness.training.given_gradients import divisor_of


def slices_of(model: Model, held: Held) -> dict[str, Slice]:
    """By their plain names, and without those of which this rank holds nothing."""
    slices = {model.name_of(name): Slice.of(value) for name, value in held.items()}
    for name, (region, values, _) in slices.items():
        if len(values) != region.size:
            raise Unreadable(f"{name} is not where its engine is known to keep it")
    return {name: held for name, held in slices.items() if held.region.size}


def parts_of(model: Model, held: Held, store: TensorStore, keep: Keep) -> Parts:
    return {name: store.add(values, keep) for name, values in slices_of(model, held).items()}


def has_gradient(tensor: Any) -> bool:
    """Whether it has one that is not all zeros."""
    if tensor.grad is None:
        return False
    gradient = plain(local(tensor.grad)).to_dense().reshape(-1)
    return bool(gradient[:1024].any() or gradient.count_nonzero())


class StepReader:
    """Holds what lasts from one step to the next."""

    def __init__(self, store: TensorStore, plan: Plan) -> None:
        self.store = store
        self.is_baseline, self.keeps_gradients = plan.is_baseline, plan.keeps_gradients
        # A baseline that is given the command's weights need not store them again.
        self.keep_before = Keep.DIGEST if plan.forced or plan.keeps_samples else Keep.VALUES
        self.keep_after = Keep.DIGEST if plan.is_baseline else Keep.VALUES
        if plan.keeps_weights:
            self.keep_before = self.keep_after = Keep.VALUES
        self.replay = Replay()
        self.last_state: OptimizerState = {}
        # The parameters whose state a replay can go on with. For any other, the replay on this rank
        # takes the optimizer's state over, and the one on whole tensors has it recorded.
        self.continued: set[str] = set()
        self._optimizers: dict[int, tuple[Any, Optimizer]] = {}  # held, so that ids stay unique

    def forget_optimizers(self) -> None:
        self._optimizers, self.continued = {}, set()

    def description_of(self, optimizer: Any, spans: Mapping[str, Span]) -> Optimizer:
        if id(optimizer) not in self._optimizers:
            names = {
                id(s.stepped): n for n, s in spans.items() if s.stepped.shape == s.region.shape
            }
            description = describe(optimizer, len(self._optimizers), names, self.store)
            if description.torch_class is None:
                description = _with_its_source(description, spans)
            self._optimizers[id(optimizer)] = optimizer, description
        return self._optimizers[id(optimizer)][1]


class StepReading:
    """One optimizer's turn: made as it begins, told of each gradient, and finished at its end."""

    def __init__(
        self,
        reader: StepReader,
        layouts: Mapping[Model, Layout],
        held: set[int] | None,
        began: StepBegan | None,
    ) -> None:
        self._reader, self._store = reader, reader.store
        self.layouts, self.began = layouts, began
        self.is_skipped, self.strays = False, 0
        self.changed: Parts = {}
        self.copied: Parts = {}
        self.copy_names: frozenset[str] = frozenset()
        self._collectives_before = 0
        # By model, the parameters that the optimizer holds, as the model's reader names them.
        self.names = {
            model: {s.name for s in layout.reader.spans() if held is None or id(s.stepped) in held}
            for model, layout in layouts.items()
        }
        self._before = {
            name: self._store.add(weights, _keep(name, reader.keep_before))
            for name, weights in self._read_masters().items()
        }
        self._live_state = self._read_state()
        self._state_before = self._record_state(self._live_state, known=reader.last_state)
        for name in self._before:
            if _digests(self._state_before.get(name, {})) != _digests(
                reader.last_state.get(name, {})
            ):
                reader.continued.discard(name)

        self._groups: list[tuple[ParamGroup, dict[str, Any]]] = []  # each with its live self
        self._group_of: dict[str, int] = {}
        self._gradients: dict[str, Gradient] = {}
        self._shard_shapes: dict[str, tuple[int, ...]] = {}
        self._flat_norm_roundings: dict[int, float] = {}
        self._to_replay_whole: set[str] = set()
        self._to_read_last: dict[str, Span] = {}

    @property
    def has_read_gradients(self) -> bool:
        return bool(self._groups)

    def read_gradients(self, optimizer: Any, kwargs: Mapping[str, Any]) -> None:
        """As torch's optimizer begins a step. An engine may call it for a few tensors at a time."""
        index_of = {
            id(tensor): len(self._groups) + index
            for index, group in enumerate(optimizer.param_groups)
            for tensor in group["params"]
        }
        spans = {name: span for name, span in self._spans() if id(span.stepped) in index_of}
        description = self._reader.description_of(optimizer, spans)
        if description.torch_class is None and not self._groups:
            self._collectives_before = collectives_so_far()
        for index, group in enumerate(optimizer.param_groups):
            self._groups.append((ParamGroup(description, index, settings_of(group)), group))
        divisor, replayed_elsewhere = divisor_of(optimizer, kwargs), self._left_to_others(optimizer)
        for name, span in spans.items():
            # One optimizer's step may call another's, and the first to see a gradient counts.
            if name in self._group_of or not span.region.size:
                continue
            self._group_of[name] = index_of[id(span.stepped)]
            if tuple(span.stepped.shape) != span.region.shape:
                self._shard_shapes[name] = tuple(span.stepped.shape)
            if description.torch_class not in ELEMENTWISE or is_a_copy(name):
                self._prepare_whole_replay(name)
            given = span.stepped.grad
            if description.gradients == "main_grad" and _has_a_main_grad(span):
                given = given if has_gradient(span.stepped) else cast(Any, span.stepped).main_grad
            if description.gradients == "set_in_step":
                self._to_read_last[name] = span
            elif given is not None:
                self._read_gradient(name, span, given, divisor, name not in replayed_elsewhere)

    def _read_gradient(
        self, name: str, span: Span, given: Tensor, divisor: float, is_ours: bool
    ) -> None:
        gradient, summed_over = _gradient_of(span, given, divisor)
        if summed_over or gradient.region != span.region:
            self._prepare_whole_replay(name)
        reader = self._reader
        is_replayed_whole = name in self._to_replay_whole and not reader.is_baseline
        keep = Keep.VALUES if is_replayed_whole or reader.keeps_gradients else Keep.SKETCH
        self._gradients[name] = self._store.add_gradient(gradient, _keep(name, keep), summed_over)
        self._note_flat_norm_rounding(span, given)
        if reader.is_baseline or is_replayed_whole:
            return
        if not (is_ours and math.isfinite(self._gradients[name].norm)):
            reader.continued.discard(name)
            return
        # Not the live weights, which the engine may have changed since its step began.
        self._store.wait_for(self._before[name])
        weights = self._store.values(self._before[name])
        if name not in reader.continued:
            reader.replay.take_over_state(name, weights, self._live_state.get(name, {}))
            reader.continued.add(name)
        group, _ = self._groups[self._group_of[name]]
        reader.replay.step(name, weights, gradient.values, group)

    def _prepare_whole_replay(self, name: str) -> None:
        """That replay keeps its own state, so it needs the optimizer's only where that is new."""
        self._to_replay_whole.add(name)
        if name not in self._reader.continued and name in self._live_state:
            self._state_before[name] = {
                key: self._state_entry(value, Keep.VALUES, known=None)
                for key, value in self._live_state[name].items()
            }
        self._reader.continued.add(name)

    def _left_to_others(self, optimizer: Any) -> set[str]:
        """Replicas share the replay, as a checker holds their new weights to each other."""
        rank, loads = environment.rank(), [0] * environment.world_size()
        held, others = set(map(id, tensors_of(optimizer))), set()
        for model, layout in self.layouts.items():
            if not layout.is_replicated:
                continue
            trained = {n: p for n, p in layout.reader.parameters.items() if p.requires_grad}
            if all(id(parameter) in held for parameter in trained.values()):
                for name, parameter in trained.items():
                    least_busy = loads.index(min(loads))
                    loads[least_busy] += parameter.numel()
                    if least_busy != rank:
                        others.add(model.name_of(name))
        return others

    def _note_flat_norm_rounding(self, span: Span, gradient: Tensor) -> None:
        """An engine may clip by the norm of a flat shard that is longer than any one tensor."""
        flat = plain(local(gradient))
        if flat.numel() > span.region.size and id(span.stepped) not in self._flat_norm_roundings:
            flat = flat.cpu()
            self._flat_norm_roundings[id(span.stepped)] = norm_rounding(flat, norm(flat))

    def finish(self, rank: int, step: int) -> OptimizerStepped:
        reader = self._reader
        for name, span in self._to_read_last.items():
            if has_gradient(span.stepped):  # or the step has cleared it again
                self._read_gradient(name, span, cast(Tensor, span.stepped.grad), 1.0, is_ours=True)
        new_weights = self._read_masters()
        state_after = self._record_state(self._read_state(), known=self._state_before)
        updates, replay_error = reader.replay.compare(new_weights, state_after)
        reader.last_state |= {name: state_after.get(name, {}) for name in new_weights}
        return OptimizerStepped(
            rank=rank,
            step=step,
            is_skipped=self.is_skipped,
            groups=[self._as_it_ended(group, live) for group, live in self._groups],
            group_of=self._group_of,
            before=self._before,
            after={
                n: self._store.add(w, _keep(n, reader.keep_after)) for n, w in new_weights.items()
            },
            gradients=self._gradients,
            flat_norm_rounding=max(self._flat_norm_roundings.values(), default=0.0),
            state_before=self._state_before,
            state_after=state_after,
            updates=updates,
            replay_error=replay_error,
            to_replay_whole=frozenset(self._to_replay_whole),
            shard_shapes=self._shard_shapes,
            strays=self.strays,
            changed=self.changed,
            copied=self.copied,
            copy_names=self.copy_names,
        )

    def _as_it_ended(self, group: ParamGroup, live: Mapping[str, Any]) -> ParamGroup:
        now, optimizer = settings_of(live), group.optimizer
        changed = frozenset(key for key, value in group.settings.items() if now.get(key) != value)
        if optimizer.torch_class is None and collectives_so_far() > self._collectives_before:
            optimizer = replace(optimizer, communicates=True)
        return replace(group, optimizer=optimizer, changed_by_step=changed)

    def _spans(self) -> Iterator[tuple[str, Span]]:
        for model, layout in self.layouts.items():
            yield from ((model.name_of(span.name), span) for span in layout.reader.spans())

    def _read_masters(self) -> dict[str, Slice]:
        masters: dict[str, Slice] = {}
        for model, layout in self.layouts.items():
            held = {n: m for n, m in layout.reader.masters().items() if n in self.names[model]}
            masters |= slices_of(model, held)
        return masters

    def _read_state(self) -> dict[str, dict[str, Any]]:
        return {
            model.name_of(name): entries
            for model, layout in self.layouts.items()
            for name, entries in _optimizer_state(layout.reader).items()
            if name in self.names[model]
        }

    def _record_state(
        self, live: Mapping[str, Mapping[str, Any]], known: OptimizerState
    ) -> OptimizerState:
        return {
            name: {
                key: self._state_entry(value, Keep.DIGEST, known.get(name, {}).get(key))
                for key, value in entries.items()
            }
            for name, entries in live.items()
        }

    def _state_entry(self, value: Any, keep: Keep, known: StateEntry | None) -> StateEntry:
        """`known` is an earlier reading, whose sums hold if the digest is the same."""
        if not isinstance(value, Tensor | Slice):
            return StateEntry(norm=float(abs(value)), number=plain_number(value))
        held = value if isinstance(value, Slice) else Slice.of(value.to_dense())
        held = held._replace(values=held.values.cpu())
        part = self._store.add(held, keep)
        if (
            known
            and known.part
            and (known.part.digest, known.part.region) == (part.digest, part.region)
        ):
            return replace(known, part=part)
        is_sharded_alike = isinstance(value, Slice)
        projection = projection_of(held.region, held.values) if is_sharded_alike else None
        stacked: tuple[float, ...] = ()
        if not is_sharded_alike and len(held.region.shape) > 2:
            stacked = tuple(map(norm, held.values.view(held.region.shape)))
        return StateEntry(norm=norm(held.values), part=part, projection=projection, stacked=stacked)


def _digests(entries: Mapping[str, StateEntry]) -> dict[str, object]:
    return {
        key: entry.part.digest if entry.part else entry.number for key, entry in entries.items()
    }


def _optimizer_state(reader: ModelReader) -> dict[str, dict[str, Any]]:
    """Its tensors and numbers. Some fused Adams keep the step count in the group instead."""
    kept = Tensor | Slice | int | float
    state = {
        name: {k: v for k, v in entries.items() if isinstance(k, str) and isinstance(v, kept)}
        for name, entries in reader.optimizer_state().items()
    }
    counting_groups = [g for g in reader.optimizer.param_groups if type(g.get("step")) is int]
    counts = {id(tensor): group["step"] for group in counting_groups for tensor in group["params"]}
    for span in reader.spans() if counts else ():
        if span.name in state and id(span.stepped) in counts:
            state[span.name].setdefault("step", counts[id(span.stepped)])
    return state


def _keep(name: str, otherwise: Keep) -> Keep:
    """A copy is placed by its values, and then cut into its parameters."""
    return Keep.VALUES if is_a_copy(name) else otherwise


def _with_its_source(description: Optimizer, spans: Mapping[str, Span]) -> Optimizer:
    """As the first step of an optimizer of the script's own begins."""
    copies = [span.stepped for name, span in spans.items() if is_a_copy(name)]
    if copies and not any(map(has_gradient, copies)):
        return replace(description, gradients="set_in_step")
    if any(map(_has_a_main_grad, spans.values())):
        return replace(description, gradients="main_grad")
    return description


def _has_a_main_grad(span: Span) -> bool:
    """Megatron and its followers accumulate a parameter's gradient there, in fp32."""
    main_grad = getattr(span.stepped, "main_grad", None)
    return isinstance(main_grad, Tensor) and main_grad.shape == span.stepped.shape


def _gradient_of(span: Span, gradient: Any, divisor: float) -> tuple[Slice, tuple[int, ...]]:
    """On the CPU and without a loss scale, and the ranks over which it is yet to be summed."""
    if gradient.is_sparse:
        gradient = gradient.to_dense()
    held, placements = span.cut(gradient), getattr(gradient, "placements", ())
    if placements != getattr(span.stepped, "placements", ()):
        held = Slice.within(region_of(gradient), local(gradient))
    partial = {axis: p.reduce_op for axis, p in enumerate(placements) if p.is_partial()}
    for axis, reduction in partial.items():
        if reduction == "avg":
            divisor *= gradient.device_mesh.size(axis)
        elif reduction != "sum":
            raise Unreadable(f"the gradient of {span.name} is yet to be reduced, by {reduction}")
    values = held.values if divisor == 1 else held.values.float() / divisor
    summed_over = ranks_along(gradient.device_mesh, partial) if partial else ()
    return held._replace(values=values.cpu()), summed_over
