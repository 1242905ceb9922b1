"""Puts a model's tensors together again from its ranks, without the engine's own gathering."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.engines.colossalai_zero_state import Parts, gather_flat
from harness.engines.protocol import OptimizerState, ShardEnds, Tensors


class ReplicatedState:
    """Answers as `ZeroState` does, for the optimizers that split nothing among replicas."""

    def __init__(self, optimizer: Any, parameters: Mapping[str, Tensor]) -> None:
        self._optimizer = optimizer
        self._precision = getattr(optimizer, "mixed_precision", None)
        master_of = optimizer.get_working_to_master_map() or {}
        self._masters = {name: master_of.get(id(own), own) for name, own in parameters.items()}

    def masters(self) -> Tensors:
        return {name: master.data for name, master in self._masters.items()}

    def optimizer_state(self) -> OptimizerState:
        live = self._optimizer.unwrap().state
        return {name: live[master] for name, master in self._masters.items() if live.get(master)}

    def shard_ends(self) -> ShardEnds:
        return {}

    def await_weights(self) -> None:
        """No transfer outlasts a step."""

    def loss_scale(self) -> float:
        return getattr(self._precision, "loss_scale", 1.0)

    def set_aside(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"masters": copy.deepcopy(self.masters())}
        if self._precision is not None and hasattr(self._precision, "grad_scaler"):
            parts["loss scale"] = copy.deepcopy(self._precision.grad_scaler)
        return parts

    def put_back(self, part: str, kept: Any) -> None:
        if part == "loss scale":
            self._optimizer.mixed_precision.grad_scaler = copy.deepcopy(kept)
        elif part == "masters":
            for name, master in self.masters().items():
                master.copy_(kept[name])
        else:
            raise KeyError(part)


class PlainNames(NamedTuple):
    """What the model's parameters were before the plugin cut, padded and dealt them out."""

    shapes: dict[str, torch.Size]
    first_names: dict[str, str]  # a last stage holds a tied embedding under the head's name only

    @classmethod
    def of(cls, model: nn.Module) -> "PlainNames":
        first = {id(parameter): name for name, parameter in model.named_parameters()}
        every = dict(model.named_parameters(remove_duplicate=False))
        return cls(
            shapes={name: parameter.shape for name, parameter in every.items()},
            first_names={name: first[id(parameter)] for name, parameter in every.items()},
        )


class _Cut(NamedTuple):
    """How tensor parallelism cut one parameter."""

    dimension: int
    fused: list[int]  # a shard's share of each layer that is fused in it, such as Q, K and V


class Assembly:
    """Undoes tensor parallelism, vocabulary padding and the pipeline.

    A rank reports its own copy of whatever it holds whole, so that copies which drift apart show.
    """

    def __init__(self, plugin: Any, model: nn.Module, plain: PlainNames) -> None:
        self._tp_group, self._pp_group = plugin.tp_group, plugin.pp_group
        self._tp_size, self._stages = plugin.tp_size, plugin.pp_size
        self._shapes = plain.shapes
        self._cuts = {
            known_as: cut
            for name, _ in model.named_parameters(remove_duplicate=False)
            if (cut := self._cut_of(model, name))
            for known_as in (name, plain.first_names[name])
        }
        self.padding = {
            name: self._padding_of(name, own)
            for name, own in model.named_parameters(remove_duplicate=False)
            if hasattr(own, "_padding_dim")
        }
        held = [plain.first_names[name] for name, _ in model.named_parameters()]
        by_stage: list[Any] = [None] * self._stages
        dist.all_gather_object(by_stage, held, self._pp_group)
        self._stage_of = {name: stage for stage, names in enumerate(by_stage) for name in names}

    def _cut_of(self, model: nn.Module, name: str) -> _Cut | None:
        from colossalai.tensor.d_tensor import api

        parameter = model.get_parameter(name)
        if api.is_distributed_tensor(parameter):
            dimension = api.get_shard_dim_1d(parameter)
            return _Cut(dimension, [parameter.shape[dimension]])
        if api.is_customized_distributed_tensor(parameter):
            sizes = zip(parameter.shape, self._shapes[name], strict=True)
            dimension = [own < whole for own, whole in sizes].index(True)
            owner: Any = model.get_submodule(name.rpartition(".")[0])
            return _Cut(dimension, [size // self._tp_size for size in owner.split_sizes])
        return None

    def _padding_of(self, name: str, own: Tensor) -> int:
        """The elements of this rank's share of a vocabulary that lie past its last word."""
        rows = own.shape[0]
        end = rows * (dist.get_rank(self._tp_group) + 1 if name in self._cuts else 1)
        return min(max(end - self._shapes[name][0], 0), rows) * own.shape[1:].numel()

    def of_this_stage(self, tensors: Tensors) -> Tensors:
        joined = self._join_layers({(name, ""): tensor for name, tensor in tensors.items()})
        return {name: tensor for (name, _), tensor in joined.items()}

    def of_all_stages(self, tensors: Tensors) -> Tensors:
        parts = {(name, ""): tensor for name, tensor in self.of_this_stage(tensors).items()}
        return {name: tensor for (name, _), tensor in self._join_stages(parts).items()}

    def optimizer_state(self, own: OptimizerState) -> OptimizerState:
        parts = {
            (name, key): torch.as_tensor(value)
            for name, state in own.items()
            for key, value in state.items()
            if value is not None
        }
        steps = {part: value for part, value in parts.items() if part[1] == "step"}
        moments = {part: value for part, value in parts.items() if part not in steps}
        whole: OptimizerState = {}
        for (name, key), value in self._join_stages(self._join_layers(moments) | steps).items():
            whole.setdefault(name, {})[key] = value
        return whole

    def _join_layers(self, own: Parts) -> Parts:
        whole = dict(own)
        if self._tp_size > 1:
            shards = {part: tensor for part, tensor in own.items() if part[0] in self._cuts}
            for part, flat in gather_flat(shards, self._tp_group).items():
                dimension, fused = self._cuts[part[0]]
                pieces = [
                    shard.split(fused, dimension) for shard in flat.view(-1, *own[part].shape)
                ]
                by_layer = [piece for layer in zip(*pieces, strict=True) for piece in layer]
                whole[part] = torch.cat(by_layer, dimension)
        # Only vocabularies are padded, and they run along the first dimension.
        return {
            part: tensor[: self._shapes[part[0]][0]] if tensor.ndim else tensor
            for part, tensor in whole.items()
        }

    def _join_stages(self, own: Parts) -> Parts:
        if self._stages == 1:
            return own
        whole = dict(own)
        for (name, key), flat in gather_flat(own, self._pp_group).items():
            by_stage = flat.view(self._stages, *(() if key == "step" else self._shapes[name]))
            whole.setdefault((name, key), by_stage[self._stage_of[name]])
        return whole
