"""An engine's state as each rank holds it, through its reader alone."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.causes import Cause
from harness.causes.state import incomplete_working_weight, other_slice_length, other_state_shape
from harness.checkers.working_weights import working_weights_figure
from harness.collectives.joining import join
from harness.collectives.messages import from_all_ranks
from harness.engines.reader import Held, OptimizerState, StateReader
from harness.events.records import Part, Parts, StateRead
from harness.judge.holders import Holders, Spread
from harness.judge.slices import Region, Slice, left_out
from harness.judge.snapshot import ParameterLayout, Snapshot, misshapen, uncovered
from harness.judge.tensors import Dtypes, Tensors, checksums, copied
from harness.judge.trace import Figure, Moment


class Misshapen(Exception):
    """Raised on all ranks at once. Nothing can be compared until names and shapes are DDP's."""

    def __init__(self, faults: Iterable[tuple[str, Cause]]) -> None:
        self.faults = dict(faults)


class SortedState(NamedTuple):
    moments: dict[str, dict[str, Tensor]]
    steps: dict[str, Tensor]
    others: dict[str, Tensor]  # what does not lie as the masters do, by "parameter.key"


def sort_state(
    state: OptimizerState, regions: Mapping[str, Region], keys: Collection[str], dtype: torch.dtype
) -> SortedState:
    """`keys` are those of Adam or SGD, which get zeros where they do not exist yet. Without any,
    all that the optimizer keeps is taken as it is."""
    found = SortedState({key: {} for key in keys}, {}, {})
    for name, region in regions.items():
        own: dict[str, Any] = {k: v for k, v in state.get(name, {}).items() if v is not None}
        if "exp_avg" in keys or (not keys and "step" in own):
            found.steps[name] = torch.tensor(float(own.pop("step", 0)))
        for key in keys or own:
            value = own.get(key, Slice(region, torch.zeros(1, dtype=dtype).expand(region.size)))
            if isinstance(value, Tensor | Slice | int | float):
                part = Slice.of(value if isinstance(value, Tensor | Slice) else torch.tensor(value))
                if part.region == region and len(part.values) == region.size:
                    found.moments.setdefault(key, {})[name] = part.values.cpu()
                else:
                    found.others[f"{name}.{key}"] = part.values.to("cpu", copy=True)
    return found


def _slices(held: Held, names: Mapping[str, str]) -> dict[str, Slice]:
    """Without the empty ones, but for a tensor that is empty as a whole: that may be a fault."""
    parts = {names.get(name, name): Slice.of(value) for name, value in held.items()}
    return {n: part for n, part in parts.items() if part.region.size or 0 in part.region.shape}


def _holders(
    parts: Mapping[str, Slice], layout: ParameterLayout, faults: Mapping[str, Cause]
) -> Holders:
    short = {
        name: other_slice_length(name, len(values), expected=region.size)
        for name, (region, values, _) in parts.items()
        if len(values) != region.size
    }
    regions = {name: part.region for name, part in parts.items()}
    regions_by_rank, faults_by_rank = zip(
        *from_all_ranks((regions, {**faults, **short})), strict=True
    )
    holders = Holders(dist.get_rank(), regions_by_rank)
    found = [
        *(fault for own in faults_by_rank for fault in own.items()),
        *misshapen(holders, layout),
    ]
    if found:
        raise Misshapen(found)
    return holders


def view_of(
    reader: StateReader, layout: ParameterLayout, keys: Collection[str], dtype: torch.dtype
) -> Snapshot:
    """Its masters and moments may be the engine's own memory. `keys` are as in `sort_state`."""
    masters = _slices(reader.masters(), layout.first_names)
    masters = {
        n: m for n, m in masters.items() if n not in layout.shapes or layout.shapes[n].numel()
    }
    state = {layout.first_names.get(n, n): own for n, own in reader.optimizer_state().items()}
    regions = {name: masters[name].region for name in layout.trainable if name in masters}
    moments, steps, others = sort_state(state, regions, keys, dtype)
    misfits = {name: other_state_shape(name) for name in others} if keys else {}
    holders = _holders(masters, layout, misfits)
    if faults := list(uncovered(holders, layout)):
        raise Misshapen(faults)
    return Snapshot(
        holders=holders,
        masters={name: part.values.cpu() for name, part in masters.items()},
        moments=moments,
        steps=steps,
        other_state=others,
        buffers=copied(reader.buffers()),
        loss_scale=float(reader.loss_scale()),
    )


def event_of(moment: Moment, state: Snapshot) -> StateRead:
    """The digests of the master weights, and of whatever else other ranks hold too."""
    holders, kinds = state.holders, state.parts()

    def digests(tensors: Tensors, regions: Mapping[str, Region]) -> Parts:
        sums = checksums({name: tensors[name] for name in regions})
        return {name: Part(regions[name], str(sums[name]), tensors[name].dtype) for name in regions}

    parameter_of = {name: name.rpartition(".")[0] for name in kinds["moments"]}
    shared = {n: holders.own[p] for n, p in parameter_of.items() if len(holders.peers(p)) > 1}
    others = {"moments": digests(kinds["moments"], shared)}
    for kind in ("step", "loss scale", "scheduler"):
        others[kind] = digests(kinds[kind], dict.fromkeys(kinds[kind], Region.whole(())))
    return StateRead(
        rank=holders.rank,
        step=moment.step,
        situation=moment.situation,
        weights=digests(state.masters, holders.own),
        others=others,
    )


def working_figures(
    reader: StateReader, layout: ParameterLayout, masters: Spread, dtypes: Dtypes
) -> dict[str, Figure]:
    """Holds this rank's working weights to these masters, rounded. By each name of a parameter."""
    working = _slices(reader.working_weights(), {})
    holders = _holders(working, layout, {})
    held = {layout.first_names[name] for name, at in holders.of.items() if not left_out(tuple(at))}
    if lost := [name for name in masters.holders.of if name not in held]:
        raise Misshapen((name, incomplete_working_weight(name)) for name in lost)

    def has_at_hand(rank: int, name: str) -> bool:
        own = masters.holders.by_rank[rank].get(layout.first_names[name])
        return own is not None and (own.is_whole or own == holders.by_rank[rank][name])

    figures = {}

    def compare(name: str, master: Tensor) -> None:
        replica = holders.partial.get(name)
        figure = working_weights_figure(name, working[name], master.to(dtypes(name)), replica)
        figures[name] = figure._replace(tensor=layout.first_names[name])

    to_fetch: dict[str, list[str]] = {}
    for name, (region, *_) in working.items():
        first = layout.first_names[name]
        if has_at_hand(holders.rank, name):
            own = masters.own[first]
            compare(name, own if len(own) == region.size else region.of(own.view(region.shape)))
        else:
            to_fetch.setdefault(first, []).append(name)
    wanted = [
        {layout.first_names[name] for name in regions if not has_at_hand(rank, name)}
        for rank, regions in enumerate(holders.by_rank)
    ]
    for first, whole in join(masters, wanted):
        for name in to_fetch[first]:
            compare(name, working[name].region.of(whole))
    return figures
