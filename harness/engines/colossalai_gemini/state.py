"""Reads Gemini's chunks where they lie, since its own state dict rounds the master weights."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.protocol import OptimizerState, ShardEnds, Tensors

MOMENTS = ("exp_avg", "exp_avg_sq")


class GeminiState:
    """The state of a GeminiDDP and its GeminiOptimizer, by the plain model's names."""

    def __init__(self, model: Any, optimizer: Any, device: torch.device) -> None:
        self._model = model
        self._optimizer = optimizer
        self._device = device
        self._chunks = model.chunk_manager.get_chunks(model.fp16_params)
        # The chunks that the optimizer steps, laid out like the working ones.
        self._stepped_chunks = [chunk.paired_chunk or chunk for chunk in self._chunks]
        self._frozen = {
            name: parameter.data
            for name, parameter in model.named_parameters()
            if not parameter.requires_grad
        }
        # The optimizer holds a piece of each parameter that reaches into this rank's shard.
        self._pieces = {
            model.param2name[optimizer.id_to_real_params[index]]: piece
            for index, piece in optimizer.id_to_fake_params.items()
        }

    def masters(self) -> Tensors:
        return self._frozen | self._whole([chunk.payload for chunk in self._stepped_chunks])

    def working_weights(self) -> Tensors:
        # An offloaded chunk is out of date after a step, and is cast from its masters when used.
        payloads = [
            chunk.payload if chunk.optim_sync_flag else chunk.paired_chunk.payload.to(chunk.dtype)
            for chunk in self._chunks
        ]
        weights = self._frozen | self._whole(payloads)
        first_name = self._model.param2name
        return {
            name: weights[first_name[tensor]] for name, tensor in self._model.name2param.items()
        }

    def optimizer_state(self) -> OptimizerState:
        own = {name: (s["step"], s["exp_avg"].dtype) for name, s in self._own_state().items()}
        by_rank: list[Any] = [None] * dist.get_world_size(self._model.zero_group)
        dist.all_gather_object(by_rank, own, self._model.zero_group)
        # This rank's own count comes last, so that ranks which count differently show it.
        known = {name: entry for entries in (*by_rank, own) for name, entry in entries.items()}
        moments = {key: self._whole(self._as_payloads(key)) for key in MOMENTS}
        return {
            name: {"step": step, **{key: moments[key][name].to(dtype) for key in MOMENTS}}
            for name, (step, dtype) in known.items()
        }

    def shard_ends(self) -> ShardEnds:
        ends = {}
        for name, piece in self._pieces.items():
            chunk = self._optimizer.param_to_chunk16[piece]
            begin, end = self._optimizer.param_to_range[piece]
            offset = chunk.tensors_info[self._model.name2param[name]].offset
            offset -= 0 if chunk.keep_gathered else chunk.shard_begin
            ends[name] = (begin - offset, end - offset - 1)
        return ends

    def loss_scale(self) -> float:
        return getattr(self._optimizer.mix_precision_mixin, "loss_scale", 1.0)

    def set_aside(self) -> dict[str, Any]:
        scaler = getattr(self._optimizer.mix_precision_mixin, "grad_scaler", None)
        shards = [chunk.payload.clone() for chunk in self._stepped_chunks]
        return {
            "masters": shards,
            "working weights": shards,
            "moments": {
                name: {key: state[key].clone() for key in MOMENTS}
                for name, state in self._own_state().items()
            },
            "loss scale": copy.copy(scaler),  # it replaces its scale, and never writes to it
        }

    def put_back(self, part: str, kept: Any) -> None:
        if part in ("masters", "working weights"):
            for working, stepped, shard in zip(
                self._chunks, self._stepped_chunks, kept, strict=True
            ):
                stepped.payload.copy_(shard)
                working.payload.copy_(shard)
        elif part == "moments":
            for name, state in self._own_state().items():
                state.update({key: kept[name][key].to(state[key].device) for key in MOMENTS})
        elif part == "loss scale":
            self._optimizer.mix_precision_mixin.grad_scaler = kept
        else:
            raise KeyError(part)

    def _own_state(self) -> dict[str, dict[str, Any]]:
        state = self._optimizer.optim.state
        return {name: state[piece] for name, piece in self._pieces.items() if state.get(piece)}

    def _as_payloads(self, key: str) -> list[Tensor]:
        """This rank's pieces of one moment, each where its parameter lies in the chunk."""
        payloads = {chunk: torch.zeros(chunk.payload.shape) for chunk in self._chunks}
        for name, state in self._own_state().items():
            piece = self._pieces[name]
            begin, end = self._optimizer.param_to_range[piece]
            payloads[self._optimizer.param_to_chunk16[piece]][begin:end] = state[key]
        return list(payloads.values())

    def _whole(self, payloads: list[Tensor]) -> Tensors:
        """Whole tensors from this rank's payload of each chunk, in one collective at most."""
        if not self._chunks[0].keep_gathered:  # one setting holds for all chunks
            shards = torch.cat([payload.to(self._device) for payload in payloads])
            ranks = self._chunks[0].pg_size
            gathered = shards.new_empty(ranks * len(shards))
            dist.all_gather_into_tensor(gathered, shards, self._model.zero_group)
            columns = gathered.view(ranks, -1).split([len(payload) for payload in payloads], dim=1)
            payloads = [column.flatten() for column in columns]
        return {
            self._model.param2name[tensor]: payload[place.offset : place.end].view(tensor.shape)
            for chunk, payload in zip(self._chunks, payloads, strict=True)
            for tensor, place in chunk.tensors_info.items()
        }
