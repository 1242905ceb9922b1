"""Megatron-FSDP, which keeps masters and working weights in flat buffers of its own."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from harness.engines.megatron.readers.chunks import ChunksReader, Shard


class FsdpReader(ChunksReader):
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
