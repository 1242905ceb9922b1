"""Reads the state of Megatron's DDP and FSDP by the plain model's names."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.engines.megatron.plain_names import ROTARY_BUFFER, NameMap, Piece
from harness.engines.reader import (
    Given,
    Held,
    ModelReader,
    OptimizerState,
    Span,
    Tensors,
    gradients_in,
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


class ChunksReader(ModelReader):
    """Reads Megatron's DDP, with whole masters or with the distributed optimizer's runs."""

    def __init__(
        self,
        networks: Sequence[Any],
        chunks: Sequence[Any],
        optimizer: Any,
        pieces: Mapping[Any, Sequence[Piece]],
    ) -> None:
        """`chunks` are the `networks` of this rank, each in its wrappers."""
        super().__init__(nn.ModuleList(networks), optimizer)
        self.networks, self.chunks, self.pieces = networks, chunks, pieces
        self.links = links_of(optimizer)
        self.parameters = {piece.name: fused for fused in pieces for piece in pieces[fused]}

    def first_names(self) -> dict[str, str]:
        return {name: name for name in self.parameters}

    def spans(self) -> Iterator[Span]:
        for shard in self.shards():
            yield from self._spans_in(shard)

    def _spans_in(self, shard: Shard) -> Iterator[Span]:
        for piece in self.pieces[shard.parameter]:
            region, runs = piece.within(shard.start, local(shard.stepped).numel())
            yield Span(piece.name, region, shard.stepped, runs=runs)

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

    def working_weights(self) -> Held:
        return {name: part for run in self.working() for name, part in self._cut(*run).items()}

    def gradients(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Given]:
        shards = (shard for shard in self.shards() if shard.optimizer is optimizer)
        spans = (span for shard in shards for span in self._spans_in(shard))
        return gradients_in(spans, optimizer)

    def optimizer_state(self) -> OptimizerState:
        state: OptimizerState = {}
        for shard in self.shards():
            # The fused Adams count steps by group.
            counted = (g["step"] for g in shard.optimizer.param_groups if "step" in g)
            by_group = {"step": next(counted, None)} if shard.state else {}
            for key, value in (by_group | shard.state).items():
                for span in self._spans_in(shard):
                    kept = value if key == "step" else span.cut(value)
                    state.setdefault(span.name, {})[key] = kept
        return state

    def buffers(self) -> Tensors:
        rotary = getattr(self.networks[0], "rotary_pos_emb", None)
        return {} if rotary is None else {ROTARY_BUFFER: rotary.inv_freq}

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
            "moments": [local(value) for state in states for key, value in state if key != "step"],
            "step": [value for state in states for key, value in state if key == "step"],
        }

    def _scalers(self) -> list[Any]:
        return [link.grad_scaler for link in self.links if getattr(link, "grad_scaler", None)]


class FsdpReader(ChunksReader):
    """Megatron-FSDP keeps masters and working weights in flat buffers of its own."""

    def _groups(self) -> Iterator[tuple[Any, int, Any]]:
        """Each parameter, with its place in its group of buffers."""
        for group in self.chunks[0].param_and_grad_buffer.parameter_groups:
            yield from ((parameter, item, group) for item, parameter in enumerate(group.params))

    def shards(self) -> Iterator[Shard]:
        (link,) = self.links
        stepped = {p.orig_param: p for group in link.param_groups for p in group["params"]}
        for parameter, item, group in self._groups():
            start, _ = group.main_weight_buffer.locate_item_in_global_item(item)
            yield Shard(parameter, start, stepped[parameter], link.optimizer)

    def working(self) -> Iterator[tuple[Any, int, Tensor]]:
        """Under every strategy that shards, a forward pass begins by gathering."""
        for parameter, item, group in self._groups():
            if (weights := group.model_weight_buffer) is None:
                yield parameter, 0, parameter
            else:
                start, _ = weights._get_item_slice_in_shard(item)
                yield parameter, start, weights.get_item(item, only_shard=True)
