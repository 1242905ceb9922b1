"""Megatron's DDP, with whole masters or with the distributed optimizer's runs of its buckets."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.engines.megatron.readers.names import ROTARY_BUFFER, NameMap
from harness.engines.megatron.readers.pieces import Piece
from harness.engines.reader import (
    Given,
    Held,
    OptimizerState,
    ShardEnds,
    StateReader,
    Tensors,
    local,
)
from harness.judge.slices import Slice


class Shard(NamedTuple):
    """A run of one of Megatron's parameters, as one of torch's optimizers steps it."""

    parameter: Any
    start: int
    stepped: Any
    optimizer: Any

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.stepped, {})


def links_of(optimizer: Any) -> list[Any]:
    """Megatron chains one optimizer for the experts to one for the rest."""
    return list(getattr(optimizer, "chained_optimizers", [optimizer]))


def pieces_of(networks: Sequence[Any], names: NameMap) -> dict[Any, list[Piece]]:
    """By parameter. Take them before a wrapper replaces any."""
    return {p: names.pieces(net, name) for net in networks for name, p in net.named_parameters()}


class ChunksReader(StateReader):
    def __init__(
        self,
        networks: Sequence[Any],
        chunks: Sequence[Any],
        optimizer: Any,
        pieces: Mapping[Any, Sequence[Piece]],
    ) -> None:
        """`chunks` are the `networks` of this rank, each in its wrappers."""
        self.networks, self.chunks, self.pieces = networks, chunks, pieces
        self.optimizer, self.links = optimizer, links_of(optimizer)

    def shards(self) -> Iterator[Shard]:
        for link in self.links:
            inner = link.optimizer
            if hasattr(link, "model_param_group_index_map"):
                for parameter, (group, place) in link.model_param_group_index_map.items():
                    start = link._get_model_param_range_map(parameter)["param"].start
                    yield Shard(parameter, start, inner.param_groups[group]["params"][place], inner)
                continue
            copies = (getattr(link, n, ()) for n in ("fp32_from_float16_groups", "float16_groups"))
            working = {
                master: parameter
                for groups in zip(*copies, strict=True)
                for master, parameter in zip(*groups, strict=True)
            }
            for group in inner.param_groups:
                yield from (Shard(working.get(p, p), 0, p, inner) for p in group["params"])

    def working(self) -> Iterator[tuple[Any, int, Tensor]]:
        """Each parameter, with the start and the values of the run that counts on this rank."""
        awaited = {
            parameter
            for chunk in self.chunks
            for parameter, buckets in chunk.param_to_bucket_group.items()
            if chunk.ddp_config.overlap_param_gather and not buckets.param_gather_dispatched
        }
        yield from ((p, 0, p) for p in self.pieces if p not in awaited)
        for parameter, start, stepped, _ in self.shards():
            if parameter in awaited:  # the next forward pass gathers the others' runs
                yield parameter, start, parameter.data.view(-1)[start : start + stepped.numel()]

    def _cut(self, parameter: Any, start: int, tensor: Any) -> dict[str, Slice]:
        return {piece.name: piece.cut(local(tensor), start) for piece in self.pieces[parameter]}

    def masters(self) -> Held:
        cuts = (self._cut(*shard[:3]) for shard in self.shards())
        return {name: part for cut in cuts for name, part in cut.items()}

    def working_weights(self) -> Held:
        return {name: part for run in self.working() for name, part in self._cut(*run).items()}

    def gradients(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Given]:
        return {
            name: Given(part, tuple(stepped.shape))
            for parameter, start, stepped, own in self.shards()
            if own is optimizer and stepped.grad is not None
            for name, part in self._cut(parameter, start, stepped.grad).items()
        }

    def optimizer_state(self) -> OptimizerState:
        state: OptimizerState = {}
        for shard in self.shards():
            # The fused Adams count steps by group.
            counted = (g["step"] for g in shard.optimizer.param_groups if "step" in g)
            by_group = {"step": next(counted, None)} if shard.state else {}
            for key, value in (by_group | shard.state).items():
                for piece in self.pieces[shard.parameter]:
                    own = value if key == "step" else piece.cut(local(value), shard.start)
                    state.setdefault(piece.name, {})[key] = own
        return state

    def buffers(self) -> Tensors:
        rotary = getattr(self.networks[0], "rotary_pos_emb", None)
        return {} if rotary is None else {ROTARY_BUFFER: rotary.inv_freq}

    def shard_ends(self) -> ShardEnds:
        ends = {}
        for parameter, start, stepped, _ in self.shards():
            for piece in self.pieces[parameter]:
                if span := piece.within(start, local(stepped).numel())[0].span:
                    ends[piece.name] = span[0], span[-1]
        return ends

    def loss_scale(self) -> float:
        return float(self.optimizer.get_loss_scale())

    def set_aside(self) -> dict[str, Any]:
        kept: dict[str, Any] = {
            part: [tensor.detach().clone() for tensor in tensors]
            for part, tensors in self._tensors().items()
        }
        return kept | {"loss scale": copy.deepcopy([s.state_dict() for s in self._scalers()])}

    def put_back(self, part: str, kept: Any) -> None:
        if part == "loss scale":
            for scaler, state in zip(self._scalers(), kept, strict=True):
                scaler.load_state_dict(state)
        else:
            for tensor, values in zip(self._tensors()[part], kept, strict=True):
                tensor.copy_(values)

    def _tensors(self) -> dict[str, list[Tensor]]:
        states = [sorted(shard.state.items()) for shard in self.shards()]
        return {
            "masters": [local(shard.stepped) for shard in self.shards()],
            "moments": [local(value) for own in states for key, value in own if key != "step"],
            "step": [value for own in states for key, value in own if key == "step"],
        }

    def _scalers(self) -> list[Any]:
        return [link.grad_scaler for link in self.links if getattr(link, "grad_scaler", None)]
