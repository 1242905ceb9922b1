"""Reads the state of Megatron's layers and optimizers by the plain model's names.

A reader is told where the plain model's parameters lie in each of Megatron's: by `check` from the
architecture (plain_names.py), and by `compare` from Megatron's own description (description.py).
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.engines.megatron.plain_names import NameMap, Piece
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
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [link for member in optimizer.chained_optimizers for link in links_of(member)]


def shards_of(optimizer: Any) -> Iterator[Shard]:
    """All that one of Megatron's optimizers steps on this rank. Its FSDP has more to say."""
    for link in links_of(optimizer):
        inner = link.optimizer
        if inner is None:  # this rank has nothing for it to train
            continue
        if hasattr(link, "shard_fp32_groups"):  # the distributed optimizer
            in_fp32 = _paired(link.shard_fp32_groups, link.model_fp32_groups)
            copies = _paired(link.shard_fp32_from_float16_groups, link.model_float16_groups)
            for stepped, parameter in (in_fp32 | copies).items():
                start = link._get_model_param_range_map(parameter)["param"].start
                yield Shard(parameter, start, stepped, inner)
        else:
            masters = getattr(link, "fp32_from_float16_groups", ())
            copies = _paired(masters, getattr(link, "float16_groups", ()))
            for group in inner.param_groups:
                yield from (Shard(copies.get(p, p), 0, p, inner) for p in group["params"])


def _paired(masters: Sequence[Any], parameters: Sequence[Any]) -> dict[Any, Any]:
    """Both have a list for each parameter group."""
    return dict(zip(chain(*masters), chain(*parameters), strict=True))


def pieces_of(networks: Sequence[Any], names: NameMap) -> dict[Any, list[Piece]]:
    """By parameter. Take them before a wrapper replaces any."""
    return {p: names.pieces(net, name) for net in networks for name, p in net.named_parameters()}


class PiecesReader(ModelReader):
    """Reads Megatron's layers under one of torch's optimizers, which steps their parameters."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        pieces: Mapping[Any, Sequence[Piece]],
        optimizer: Any,
    ) -> None:
        """`modules` are this rank's, by their paths in the plain model."""
        super().__init__(nn.Module(), optimizer)
        self.modules, self.pieces = dict(modules), pieces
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
        return (Shard(parameter, 0, parameter, self.optimizer) for parameter in self.pieces)

    def working(self) -> Iterator[tuple[Any, int, Tensor]]:
        """Each parameter, with the start and the values of the run that counts on this rank."""
        return ((parameter, 0, parameter) for parameter in self.pieces)

    def _cut(self, parameter: Any, start: int, tensor: Any) -> dict[str, Slice]:
        return {piece.name: piece.cut(local(tensor), start) for piece in self.pieces[parameter]}

    def stored(self, name: str, parameter: Any) -> Slice:
        return self._cut(parameter, 0, parameter)[name]

    def working_weights(self) -> Held:
        return {name: part for run in self.working() for name, part in self._cut(*run).items()}

    def buffers(self) -> Tensors:
        """Megatron keeps the rotary frequencies as a plain attribute."""
        frequencies = {
            f"{path}.inv_freq": vars(module)["inv_freq"]
            for path, module in self.modules.items()
            if isinstance(vars(module).get("inv_freq"), Tensor)
        }
        return super().buffers() | frequencies


class ChunksReader(PiecesReader):
    """Reads Megatron's optimizers, with whole masters or with the distributed optimizer's runs."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        pieces: Mapping[Any, Sequence[Piece]],
        optimizer: Any,
        chunks: Sequence[Any],
    ) -> None:
        """`chunks` are Megatron's DDP or FSDP around each network of this rank."""
        super().__init__(modules, pieces, optimizer)
        self.chunks, self.links = chunks, links_of(optimizer)

    def shards(self) -> Iterator[Shard]:
        return (shard for shard in shards_of(self.optimizer) if shard.parameter in self.pieces)

    def working(self) -> Iterator[tuple[Any, int, Tensor]]:
        awaited = {
            parameter
            for chunk in self.chunks
            # Its hooks gather the weights. Megatron-LM takes them off for its first step.
            if chunk.remove_forward_pre_hook_handles
            for parameter, buckets in chunk.param_to_bucket_group.items()
            if not buckets.param_gather_dispatched or buckets.param_gather_handle is not None
        }
        yield from ((p, 0, p) for p in self.pieces if p not in awaited)
        for parameter, start, stepped, _ in self.shards():
            if parameter in awaited:  # a forward pass is yet to bring the others' runs
                yield parameter, start, parameter.data.view(-1)[start : start + stepped.numel()]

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
                by_element = key != "step" and getattr(value, "shape", None) == shard.stepped.shape
                for span in self._spans_in(shard):
                    state.setdefault(span.name, {})[key] = span.cut(value) if by_element else value
        return state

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
        for chunk in self.chunks:
            for group in chunk.param_and_grad_buffer.parameter_groups:
                yield from ((parameter, item, group) for item, parameter in enumerate(group.params))

    def shards(self) -> Iterator[Shard]:
        stepped = {shard.stepped.orig_param: shard for shard in shards_of(self.optimizer)}
        for parameter, item, group in self._groups():
            if parameter in stepped:
                start, _ = group.main_weight_buffer.locate_item_in_global_item(item)
                yield stepped[parameter]._replace(parameter=parameter, start=start)

    def stored(self, name: str, parameter: Any) -> Slice:
        (run,) = (run for run in self.working() if run[0] is parameter)
        return self._cut(*run)[name]

    def working(self) -> Iterator[tuple[Any, int, Tensor]]:
        """Under every strategy that shards, a forward pass begins by gathering."""
        for parameter, item, group in self._groups():
            if (weights := group.model_weight_buffer) is None:
                yield parameter, 0, parameter
            else:
                start, _ = weights._get_item_slice_in_shard(item)
                yield parameter, start, weights.get_item(item, only_shard=True)
