"""Reads the state of ColossalAI's LowLevelZeroOptimizer, without the engine's own gathering."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from harness.engines.all_ranks import from_all_ranks
from harness.engines.protocol import OptimizerState, ShardEnds, Tensors

# By a parameter's name, and by what the tensor holds of it: "master", "exp_avg" and so on.
Parts = dict[tuple[str, str], Tensor]


def gather_flat(shards: Parts, group: Any) -> Parts:
    """Every rank's shards end to end, on the CPU, with their padding.

    `group` is a process group, or a tuple of the groups that span a mesh, outermost first.
    A rank that lacks a key gives zeros, which is what moments are before their first step.
    """
    by_rank = [shards]
    for axis in reversed(group if isinstance(group, tuple) else (group,)):
        by_rank = [held for ranks in from_all_ranks(by_rank, axis) for held in ranks]
    held_anywhere = {key: shard for held in by_rank for key, shard in held.items()}
    return {
        key: torch.cat(
            [(held[key] if key in held else torch.zeros_like(like)).flatten() for held in by_rank]
        )
        for key, like in held_anywhere.items()
    }


def join_state(
    local: Mapping[str, Mapping[str, Any]], join: Callable[[Parts], Parts]
) -> OptimizerState:
    """The whole optimizer state, from this rank's by name and a function that joins shards."""
    shards = {
        (name, key): value
        for name, state in local.items()
        for key, value in state.items()
        if key != "step" and value is not None
    }
    whole: OptimizerState = {}
    for (name, key), value in join(shards).items():
        whole.setdefault(name, {})[key] = value
        if key == "exp_avg":
            whole[name]["step"] = local[name].get("step", 0)
    return whole


class ZeroState:
    """Undoes ZeRO's split. Each tensor comes back in the shape of this rank's own parameter.

    `parameters` are the working parameters that this rank holds, by name, frozen ones too.
    """

    def __init__(self, optimizer: Any, parameters: Mapping[str, Tensor]) -> None:
        self._optimizer = optimizer
        self._parameters = dict(parameters)
        self._master_shards: Tensors = {
            name: optimizer.working_to_master_param[id(parameter)]
            for name, parameter in parameters.items()
            if id(parameter) in optimizer.working_to_master_param
        }

    def masters(self) -> Tensors:
        self.await_weights()
        whole = self._join({(name, "master"): shard for name, shard in self._master_shards.items()})
        frozen = {name: parameter.data for name, parameter in self._parameters.items()}
        return frozen | {name: master for (name, _), master in whole.items()}

    def optimizer_state(self) -> OptimizerState:
        live = self._optimizer.unwrap().state
        local = {name: live.get(shard, {}) for name, shard in self._master_shards.items()}
        return join_state(local, self._join)

    def _join(self, shards: Parts) -> Parts:
        group_of = self._optimizer.param_to_pg
        whole = {}
        for group in self._optimizer.pg_to_param_list:
            own = {
                key: shard
                for key, shard in shards.items()
                if group_of[self._parameters[key[0]]] == group
            }
            for key, flat in gather_flat(own, group).items():
                parameter = self._parameters[key[0]].data
                whole[key] = flat[: parameter.numel()].view(parameter.shape)
        return whole

    def shard_ends(self) -> ShardEnds:
        ends = {}
        for name, shard in self._master_shards.items():
            rank = int(self._optimizer.pid_to_bucket_store[id(self._parameters[name])].local_rank)
            ends[name] = (rank * len(shard), (rank + 1) * len(shard) - 1)
        return ends

    def await_weights(self) -> None:
        """Lets `overlap_allgather`'s transfers land, and leaves the engine its handles."""
        for parameter in self._parameters.values():
            handle = getattr(parameter, "_all_gather_handle", None)
            if handle is not None:
                handle.wait()

    def loss_scale(self) -> float:
        return getattr(self._optimizer.mixed_precision_mixin, "loss_scale", 1.0)

    def set_aside(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "masters": {name: shard.detach().clone() for name, shard in self._master_shards.items()}
        }
        scaler = getattr(self._optimizer.mixed_precision_mixin, "grad_scaler", None)
        if scaler is not None:
            parts["loss scale"] = copy.deepcopy(scaler)
        return parts

    def put_back(self, part: str, kept: Any) -> None:
        if part == "loss scale":
            self._optimizer.mixed_precision_mixin.grad_scaler = copy.deepcopy(kept)
        elif part == "masters":
            for name, shard in self._master_shards.items():
                shard.data.copy_(kept[name])
        else:
            raise KeyError(part)
