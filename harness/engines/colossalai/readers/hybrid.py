"""HybridParallelPlugin's tensor-parallel shards, padded vocabularies and pipeline stages."""

from typing import Any

import torch.distributed as dist

from harness.engines.colossalai.readers.shardformer import regions_in
from harness.engines.colossalai.readers.zero import ZeroReader
from harness.judge.slices import Region, Slice


class HybridReader(ZeroReader):
    """A last stage holds a tied embedding under the head's name only, and reports it so."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        group = model.tp_group
        self._regions = regions_in(self.model, dist.get_rank(group), dist.get_world_size(group))

    def region_of(self, name: str) -> Region:
        return self._regions[name]

    def stored(self, name: str, parameter: Any) -> Slice:
        return Slice.within(self._regions[name], parameter)

    def padding(self, name: str) -> int:
        if name not in self._regions:
            return 0
        return self.model.get_parameter(name).numel() - self._regions[name].size
