"""Gemini's chunks, read where they lie, since its own state dict rounds the master weights."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from harness.engines.colossalai.readers.shardformer import regions_in
from harness.engines.colossalai.readers.wrapper import WrapperReader
from harness.engines.reader import ShardEnds, Span, Tensors
from harness.judge.slices import Slice


class GeminiReader(WrapperReader):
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
            yield self._names[parameter], piece, *_part(parameter, chunk, payload)

    def stored(self, name: str, parameter: Any) -> Tensor | Slice:
        if not parameter.requires_grad:
            return Slice.within(self._regions[name], parameter)
        chunk = self._manager.get_chunk(parameter)
        # An offloaded chunk is out of date after a step, and is cast from its masters when used.
        source = chunk if chunk.optim_sync_flag else chunk.paired_chunk
        start, values = _part(parameter, chunk, source.payload)
        return Slice.within(self._regions[name].part(start, len(values)), values.to(chunk.dtype))

    def restorable(self) -> dict[str, Tensors]:
        masters = {str(n): (c.paired_chunk or c).payload for n, c in enumerate(self._chunks)}
        return {"masters": masters, "working weights": masters, "moments": self.moments()}

    def put_back(self, part: str, kept: Any) -> None:
        super().put_back(part, kept)
        for chunk in self._chunks if part in ("masters", "working weights") else ():
            chunk.payload.copy_((chunk.paired_chunk or chunk).payload)


def _part(parameter: Tensor, chunk: Any, payload: Tensor) -> tuple[int, Tensor]:
    """What a payload, which is all of a chunk or a shard, holds of a parameter, and from where."""
    place = chunk.tensors_info[parameter]
    begin = 0 if len(payload) == chunk.chunk_size else chunk.shard_begin
    values = payload[max(place.offset - begin, 0) : max(place.end - begin, 0)]
    return max(begin - place.offset, 0), values
