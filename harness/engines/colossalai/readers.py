"""Reads the state of ColossalAI's ZeRO, hybrid plugin, Gemini and legacy ZeRO."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.engines.layout_protocol import Unreadable, is_instance
from harness.engines.reader import Held, ModelReader, ShardEnds, Span, Tensors, by_first_name
from harness.judge.slices import Region, Slice


class WrapperReader(ModelReader):
    """ColossalAI's optimizer wrappers all have masters, and a loss scale of their own."""

    def __init__(self, model: nn.Module, optimizer: Any, scaling: Any) -> None:
        """`scaling` is the object that holds the wrapper's `grad_scaler`, in fp16."""
        super().__init__(model, optimizer.unwrap() if hasattr(optimizer, "unwrap") else optimizer)
        self.wrapper = optimizer
        self._scaling = scaling if hasattr(scaling, "grad_scaler") else None

    def restorable(self) -> dict[str, Tensors]:
        """By part, the live tensors that its checkpoints are known to lose."""
        return {"masters": {span.name: span.at_rest for span in self.spans()}}

    def loss_scale(self) -> float:
        return self._scaling.loss_scale if self._scaling else 1.0

    def set_aside(self) -> dict[str, Any]:
        kept = {
            part: {name: tensor.data.clone() for name, tensor in live.items()}
            for part, live in self.restorable().items()
        }
        if self._scaling:
            kept["loss scale"] = copy.deepcopy(self._scaling.grad_scaler)
        return kept

    def put_back(self, part: str, kept: Any) -> None:
        if part == "loss scale" and self._scaling:
            self._scaling.grad_scaler = copy.deepcopy(kept)
            return
        for name, live in self.restorable()[part].items():
            live.data = live.data.to(kept[name].dtype).copy_(kept[name])

    def moments(self) -> Tensors:
        return {
            f"{span.name}.{key}": value
            for span in self.spans()
            for key, value in self.optimizer.state.get(span.stepped, {}).items()
            if key != "step"
        }


class ZeroReader(WrapperReader):
    """LowLevelZeroOptimizer splits each padded, flat parameter evenly over its ranks."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        names = ("mixed_precision_mixin", "mixed_precision")
        scaling = next((vars(optimizer)[name] for name in names if name in vars(optimizer)), None)
        super().__init__(model, optimizer, scaling)

    def region_of(self, name: str) -> Region:
        """What this rank's module holds of a parameter."""
        return Region.whole(self.parameters[name].shape)

    def spans(self) -> Iterator[Span]:
        for name, start, shard in self._shards():
            yield Span(name, self.region_of(name).part(start, shard.numel()), shard)

    def shard_ends(self) -> ShardEnds:
        return {name: (start, start + shard.numel() - 1) for name, start, shard in self._shards()}

    def _shards(self) -> Iterator[tuple[str, int, Any]]:
        """Each master, with its start in what the module holds."""
        # The hybrid plugin's other optimizers split nothing.
        stores = getattr(self.wrapper, "pid_to_bucket_store", {})
        masters = self.masters_by_id()
        for name, parameter in self.parameters.items():
            if parameter.requires_grad and id(parameter) in masters:
                shard = masters[id(parameter)]
                rank = int(stores[id(parameter)].local_rank) if stores else 0
                yield name, rank * shard.numel(), shard

    def masters_by_id(self) -> Mapping[int, Tensor]:
        """What the optimizer steps, by the id of each parameter that it was given."""
        return self.wrapper.get_working_to_master_map()

    def working_weights(self) -> Held:
        await_gathers(self.parameters.values())
        return super().working_weights()


def await_gathers(parameters: Iterable[Tensor]) -> None:
    """Lets `overlap_allgather`'s transfers land, and leaves the engine its handles."""
    for parameter in parameters:
        if (handle := getattr(parameter, "_all_gather_handle", None)) is None:
            continue
        if parameter.is_cuda:  # where wait() would order the stream for the engine too
            torch.cuda.synchronize()
        else:
            handle.wait()


class HybridReader(ZeroReader):
    """The hybrid and MoE plugins add tensor-parallel shards, padding, stages and experts.

    Shardformer empties the layers and experts of other ranks and leaves them in place, so the names
    are the whole model's. Only a tie between stages no longer shows: a last stage holds the
    embedding under the head's name alone.
    """

    def __init__(self, model: Any, optimizer: Any, first_names: Mapping[str, str]) -> None:
        """`first_names` are those of the model before it was sharded, if they are known."""
        super().__init__(model.module, optimizer)
        group = model.tp_group
        self._regions = regions_in(self.model, dist.get_rank(group), dist.get_world_size(group))
        self._by_every_name: dict[str, Any] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            first_name = first_names.get(name, name)
            if first_name not in self._regions:  # the module of that name is on another stage
                self._regions[first_name] = self._regions[name]
                self._by_every_name[first_name] = parameter
            self._by_every_name[name] = parameter
        self.parameters = by_first_name(self.every_name())

    def every_name(self) -> Iterable[tuple[str, Any]]:
        return self._by_every_name.items()

    def masters_by_id(self) -> Mapping[int, Tensor]:
        if self.wrapper is self.optimizer:  # the model was boosted without its optimizer
            return {id(parameter): parameter for parameter in self.parameters.values()}
        masters = self.wrapper.get_working_to_master_map()
        if masters is None:  # in fp32
            return {id(p): p for group in self.optimizer.param_groups for p in group["params"]}
        return masters

    def region_of(self, name: str) -> Region:
        return self._regions[name]

    def stored(self, name: str, parameter: Any) -> Slice:
        return Slice.within(self._regions[name], parameter)

    def padding(self, name: str) -> int:
        if name not in self._regions:
            return 0
        return self._by_every_name[name].numel() - self._regions[name].size


class GeminiReader(WrapperReader):
    """Reads Gemini's chunks where they lie, since its own state dict rounds the master weights."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        """Of a GeminiDDP and its GeminiOptimizer."""
        super().__init__(model.module, optimizer, optimizer.mix_precision_mixin)
        self._manager = model.chunk_manager
        self._chunks = model.chunk_manager.get_chunks(model.fp16_params)
        self._names = model.param2name
        self._regions = regions_in(self.model, optimizer.tp_rank, optimizer.tp_size)

    def spans(self) -> Iterator[Span]:
        for name, piece, start, weights in self._pieces():
            yield Span(name, self._regions[name].part(start, len(weights)), piece, weights=weights)

    def shard_ends(self) -> ShardEnds:
        return {name: (at, at + len(weights) - 1) for name, _, at, weights in self._pieces()}

    def padding(self, name: str) -> int:
        return self.model.get_parameter(name).numel() - self._regions[name].size

    def _pieces(self) -> Iterator[tuple[str, Tensor, int, Tensor]]:
        """The optimizer holds a piece of each parameter that reaches into this rank's shard."""
        for index, piece in self.wrapper.id_to_fake_params.items():
            parameter = self.wrapper.id_to_real_params[index]
            chunk = self._manager.get_chunk(parameter)
            payload = (chunk.paired_chunk or chunk).payload
            yield self._names[parameter], piece, *_part_in_chunk(parameter, chunk, payload)

    def stored(self, name: str, parameter: Any) -> Tensor | Slice:
        if not parameter.requires_grad:
            return Slice.within(self._regions[name], parameter)
        chunk = self._manager.get_chunk(parameter)
        # An offloaded chunk is out of date after a step, and is cast from its masters when used.
        source = chunk if chunk.optim_sync_flag else chunk.paired_chunk
        start, values = _part_in_chunk(parameter, chunk, source.payload)
        return Slice.within(self._regions[name].part(start, len(values)), values.to(chunk.dtype))

    def restorable(self) -> dict[str, Tensors]:
        masters = {str(n): (c.paired_chunk or c).payload for n, c in enumerate(self._chunks)}
        return {"masters": masters, "working weights": masters, "moments": self.moments()}

    def put_back(self, part: str, kept: Any) -> None:
        super().put_back(part, kept)
        for chunk in self._chunks if part in ("masters", "working weights") else ():
            chunk.payload.copy_((chunk.paired_chunk or chunk).payload)


def _part_in_chunk(parameter: Tensor, chunk: Any, payload: Tensor) -> tuple[int, Tensor]:
    """What a payload, which is all of a chunk or a shard, holds of a parameter, and from where."""
    place = chunk.tensors_info[parameter]
    begin = 0 if len(payload) == chunk.chunk_size else chunk.shard_begin
    values = payload[max(place.offset - begin, 0) : max(place.end - begin, 0)]
    return max(begin - place.offset, 0), values


class LegacyReader(WrapperReader):
    """ShardedModelV2 and ShardedOptimizerV2 keep each tensor's shard beside its parameter."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__(model.module, optimizer, None if optimizer.bf16 else optimizer)

    def spans(self) -> Iterator[Span]:
        for name, parameter in self.parameters.items():
            if parameter in self.wrapper.master_params:
                shard = self.wrapper.master_params[parameter].payload
                yield Span(name, _legacy_region(parameter, shard), parameter, weights=shard)

    def stored(self, name: str, parameter: Any) -> Tensor | Slice:
        weight = parameter.colo_attr.sharded_data_tensor
        if not weight.is_sharded:
            return weight.payload
        return Slice.within(_legacy_region(parameter, weight.payload), weight.payload)

    def restorable(self) -> dict[str, Tensors]:
        return super().restorable() | {"moments": self.moments()}


def _legacy_region(parameter: Any, shard: Tensor) -> Region:
    whole = Region.whole(parameter.colo_attr.sharded_data_tensor.origin_shape)
    return whole.part(dist.get_rank() * shard.numel(), shard.numel())


def regions_in(model: nn.Module, rank: int, ranks: int) -> dict[str, Region]:
    """Returns what Shardformer leaves one tensor-parallel rank of each parameter, by every name."""
    return {
        name: _shardformer_region(
            name, parameter, model.get_submodule(name.rpartition(".")[0]), rank, ranks
        )
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }


def _shardformer_region(name: str, parameter: Any, owner: Any, rank: int, ranks: int) -> Region:
    from colossalai.tensor.d_tensor import api

    shape, kept = list(parameter.shape), {}
    layers = None  # the sizes of those that are fused in it, such as Q, K and V
    if api.is_distributed_tensor(parameter):
        dimension = api.get_shard_dim_1d(parameter)
        layers = [shape[dimension] * ranks]
    elif api.is_customized_distributed_tensor(parameter):
        if not hasattr(owner, "split_sizes"):
            raise Unreadable(
                f"{name} is sharded by a function of {type(owner).__name__}'s own, "
                "which does not say where its shards lie"
            )
        # GPT-2's Conv1D keeps its weight transposed.
        cuts_rows = is_instance(owner, "colossalai.shardformer.layer", "FusedLinear1D_Col")
        dimension, layers = 0 if cuts_rows else parameter.ndim - 1, owner.split_sizes
    if layers:
        shape[dimension] = sum(layers)
        starts = itertools.accumulate(layers, initial=0)
        shares = [(at, size // ranks) for at, size in zip(starts, layers, strict=False)]
        kept[dimension] = [
            range(at + rank * share, at + (rank + 1) * share) for at, share in shares
        ]
    if hasattr(parameter, "_padding_dim"):  # a vocabulary, which runs along the first
        shape[0] = parameter._origin_length
    return Region.box(shape, kept)
