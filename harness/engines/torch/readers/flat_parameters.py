"""The flat parameters of torch's first FSDP.

`summon_full_params` and the state dicts gather and free FSDP's buffers, which would refresh a
stale one.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from harness.engines.reader import Held, ModelReader, Span, plain_name
from harness.engines.torch.readers.placements import is_dtensor, region_in, region_of
from harness.judge.slices import Region, Slice, local


class _Slot(NamedTuple):
    """One parameter's place in a flat parameter."""

    span: Span
    gathered: Region  # all of it, or this rank's shard under tensor parallelism
    tied_names: list[str]
    handle: Any
    in_shard: int  # where this rank's part of it begins
    in_whole: int  # where it begins


class FlatParameterReader(ModelReader):
    """`model` is the outermost FSDP module."""

    def spans(self) -> Iterator[Span]:
        yield from (slot.span for slot in self._slots())
        yield from (Span(name, region_of(p), p) for name, p in self._ignored().items())

    def first_names(self) -> dict[str, str]:
        slots = self._slots()
        flat = {n: s.span.name for s in slots for n in (s.span.name, *s.tied_names)}
        return flat | {name: name for name in self._ignored()}

    def _ignored(self) -> dict[str, Tensor]:
        """The parameters that no FSDP unit has taken."""
        parameters = self.parameters.items()
        return {plain_name(n): p for n, p in parameters if not hasattr(p, "_fsdp_flattened")}

    def masters(self) -> Held:
        return {span.name: span.cut(span.stepped) for span in self.spans()}

    def working_weights(self) -> Held:
        """A gathered copy if one was left, else the shards."""
        weights: dict[str, Tensor | Slice] = {
            name: Slice.within(region_of(p), local(p)) if is_dtensor(p) else p
            for name, p in self._ignored().items()
        }
        for slot in self._slots():
            weights |= dict.fromkeys([slot.span.name, *slot.tied_names], _next_read(slot))
        return weights

    def _slots(self) -> Iterator[_Slot]:
        from torch.distributed.fsdp import FullyShardedDataParallel

        paths = {module: plain_name(path) for path, module in self.model.named_modules()}

        def name_of(info: Any) -> str:
            return f"{paths[info.module]}.{info.param_name}".lstrip(".")

        units = FullyShardedDataParallel.fsdp_modules(self.model)
        handles: list[Any] = [unit._handle for unit in units if unit._handle is not None]
        for handle in handles:
            flat = handle.flat_param
            extents = zip(handle._get_flat_param_offsets(), flat._is_padding_mask, strict=True)
            in_whole = [first for (first, _), is_padding in extents if not is_padding]
            tied = defaultdict(list)
            for shared in flat._shared_param_infos:
                tied[shared.prim_module, shared.prim_param_name].append(name_of(shared))
            for index, info in enumerate(flat._param_infos):
                place, spec = flat._shard_param_infos[index], flat._param_extensions[index]
                whole = region_in(spec) if spec else Region.whole(flat._shapes[index])
                region = whole.part(place.intra_param_start_idx or 0, place.numel_in_shard or 0)
                in_shard = place.offset_in_shard or 0
                # Under use_orig_params the optimizer holds each parameter's part by itself.
                stepped = (flat._params[index], 0) if flat._params else (flat, in_shard)
                span = Span(name_of(info), region, *stepped)
                yield _Slot(
                    span,
                    whole,
                    tied[info.module, info.param_name],
                    handle,
                    in_shard,
                    in_whole[index],
                )


def _next_read(slot: _Slot) -> Slice:
    flat, span = slot.handle.flat_param, slot.span
    gathered = getattr(flat, "_full_param_padded", None)
    if gathered is not None and gathered.untyped_storage().size():
        return Slice.within(slot.gathered, gathered, slot.in_whole)
    part = span.cut(span.stepped)
    # An original parameter that left the flat one's memory is written back before the gather.
    if part.values.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr():
        part = Slice.within(span.region, getattr(flat, "_local_shard", flat), slot.in_shard)
    return part._replace(values=part.values.to(slot.handle._fwd_bwd_param_dtype))
