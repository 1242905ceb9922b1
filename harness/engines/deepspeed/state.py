"""Reads masters, optimizer state and working weights out of DeepSpeed's flat buffers.

DeepSpeed's own readers will not do. GatheredParameters partitions again on leaving, which
rebuilds hpZ's secondary copy, and the safe_get functions cost a collective for each tensor,
give no step count and do not serve stage 0.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.deepspeed.pieces import Piece, exchange, join
from harness.engines.protocol import OptimizerState, ShardEnds, Tensors


class Span(NamedTuple):
    """Where a run of a parameter's elements lies in a tensor that the optimizer steps."""

    parameter: Tensor
    start: int  # in the parameter
    stepped: Tensor
    offset: int  # in `stepped`
    length: int

    def cut(self, like_stepped: Tensor) -> Tensor:
        return like_stepped.detach().reshape(-1)[self.offset : self.offset + self.length]


class StateReader:
    def __init__(
        self,
        engine: Any,
        parameters: Tensors,
        shapes: dict[str, torch.Size],
        stages: Any,
        secondary_size: int,
    ) -> None:
        """`parameters` are this rank's, tied ones under each name; `shapes` are every rank's."""
        self._engine = engine
        self._parameters = parameters
        self._names = {id(tensor): name for name, tensor in reversed(parameters.items())}
        self._shapes = shapes
        self._stages = stages
        self._secondary_size = secondary_size

    def masters(self) -> Tensors:
        pieces = [self._piece(span, "", span.cut(span.stepped)) for span in self._spans()]
        for name, parameter in self._unique_parameters():
            if not parameter.requires_grad:
                pieces.append(_stored(name, parameter))
        return {name: entry[""] for name, entry in self._whole(pieces).items()}

    def optimizer_state(self) -> OptimizerState:
        state = self._engine.basic_optimizer.state
        pieces = [
            self._piece(span, key, int(value) if key == "step" else span.cut(value))
            for span in self._spans()
            for key, value in state.get(span.stepped, {}).items()
        ]
        return self._whole(pieces)

    def working_weights(self) -> Tensors:
        if self._engine.zero_optimization_stage() < 3:
            return dict(self._parameters)
        fetched = self._next_fetch()
        return {name: fetched[self._names[id(own)]] for name, own in self._parameters.items()}

    def shard_ends(self) -> ShardEnds:
        return {
            self._names[id(span.parameter)]: (span.start, span.start + span.length - 1)
            for span in self._spans()
        }

    def _next_fetch(self) -> Tensors:
        """What stage 3 has gathered or would gather, from hpZ's secondary copy if there is one."""
        neighbourhood, place = divmod(dist.get_rank(), self._secondary_size)
        pieces = []
        for name, parameter in self._unique_parameters():
            pieces.append(_stored(name, parameter))
            if (secondary := parameter.ds_secondary_tensor) is not None:
                pieces.append(Piece(name, "secondary", place * len(secondary), secondary.detach()))
        reachable = [
            piece
            for rank, theirs in enumerate(exchange(pieces))
            for piece in theirs
            if piece.key != "secondary" or rank // self._secondary_size == neighbourhood
        ]
        whole = join(reachable, self._shapes, self._engine.device)
        fetched = {}
        for name, parameter in self._unique_parameters():
            primary = whole[name][""]
            copy = whole[name].get("secondary", primary)
            if parameter.ds_status.name == "AVAILABLE":
                copy = parameter.detach()
            # Under autocast a fetch rounds, so a copy that is merely rounded fetches the same.
            sent = getattr(parameter, "comm_dtype", primary.dtype)
            fetched[name] = primary if torch.equal(copy.to(sent), primary.to(sent)) else copy
        return fetched

    def _unique_parameters(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._parameters[name]) for name in self._names.values())

    def _piece(self, span: Span, key: str, values: Any) -> Piece:
        return Piece(self._names[id(span.parameter)], key, span.start, values)

    def _whole(self, pieces: list[Piece]) -> dict[str, dict[str, Any]]:
        partitioned = hasattr(self._engine.optimizer, "dp_process_group")
        if partitioned or self._stages is not None:
            by_rank = exchange(pieces, None if partitioned else self._stages)
            pieces = [piece for theirs in by_rank for piece in theirs]
        return join(pieces, self._shapes, self._engine.device)

    def _spans(self) -> Iterator[Span]:
        wrapper = self._engine.optimizer
        kind = type(wrapper).__name__
        if kind == "DeepSpeedZeroOptimizer_Stage3":
            return _stage_3_spans(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat)
        if kind == "DeepSpeedZeroOptimizer":
            flats, partitions = wrapper.bit16_groups_flat, wrapper.single_partition_of_fp32_groups
            rank = dist.get_rank(wrapper.dp_process_group)
            return _flat_spans(wrapper.bit16_groups, flats, partitions, rank)
        if kind == "BF16_Optimizer":
            flats, partitions = wrapper.bf16_groups_flat, wrapper.fp32_groups_flat_partition
            rank = dist.get_rank(wrapper.dp_process_group)
            return _flat_spans(wrapper.bf16_groups, flats, partitions, rank)
        if kind == "FP16_UnfusedOptimizer":
            return _whole_spans(wrapper.fp16_groups, wrapper.fp32_groups)
        groups = [group["params"] for group in wrapper.param_groups]
        return _whole_spans(groups, groups)


def _stored(name: str, parameter: Any) -> Piece:
    """This rank's share of a working weight."""
    if not hasattr(parameter, "ds_tensor"):
        return Piece(name, "", 0, parameter.detach().reshape(-1))
    shard = parameter.ds_tensor.detach()
    return Piece(name, "", dist.get_rank() * len(shard), shard)


def _whole_spans(groups: list[list[Tensor]], masters: list[list[Tensor]]) -> Iterator[Span]:
    for group, group_masters in zip(groups, masters, strict=True):
        for parameter, master in zip(group, group_masters, strict=True):
            yield Span(parameter, 0, master, 0, parameter.numel())


def _flat_spans(
    groups: list[list[Tensor]], flats: list[Tensor], partitions: list[Tensor], rank: int
) -> Iterator[Span]:
    """Each parameter is a view of its group's flat buffer, which the ranks split evenly."""
    for group, flat, partition in zip(groups, flats, partitions, strict=True):
        for parameter in group:
            # From the view itself, which holds under any reordering and padding.
            begin = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
            begin -= rank * len(partition)
            first, last = max(begin, 0), min(begin + parameter.numel(), len(partition))
            if first < last:
                yield Span(parameter, first - begin, partition, first, last - first)


def _stage_3_spans(sub_groups: list[list[Any]], partitions: list[Tensor]) -> Iterator[Span]:
    """Each parameter is split evenly, and a rank lays its shares of a sub-group end to end."""
    for sub_group, partition in zip(sub_groups, partitions, strict=True):
        offset = 0
        for parameter in sub_group:
            length = parameter.partition_numel()
            yield Span(parameter, dist.get_rank() * length, partition, offset, length)
            offset += length
