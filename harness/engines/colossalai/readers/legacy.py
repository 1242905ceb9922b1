"""ShardedModelV2 and ShardedOptimizerV2, which keep each tensor's shard beside its parameter."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from harness.engines.colossalai.readers.wrapper import WrapperReader
from harness.engines.reader import Span, Tensors
from harness.judge.slices import Region, Slice


class LegacyReader(WrapperReader):
    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__(model.module, optimizer, None if optimizer.bf16 else optimizer)

    def spans(self) -> Iterator[Span]:
        for name, parameter in self.parameters.items():
            if parameter in self.wrapper.master_params:
                shard = self.wrapper.master_params[parameter].payload
                yield Span(name, _own_region(parameter, shard), parameter, weights=shard)

    def stored(self, name: str, parameter: Any) -> Tensor | Slice:
        weight = parameter.colo_attr.sharded_data_tensor
        if not weight.is_sharded:
            return weight.payload
        return Slice.within(_own_region(parameter, weight.payload), weight.payload)

    def restorable(self) -> dict[str, Tensors]:
        return super().restorable() | {"moments": self.moments()}


def _own_region(parameter: Any, shard: Tensor) -> Region:
    whole = Region.whole(parameter.colo_attr.sharded_data_tensor.origin_shape)
    return whole.part(dist.get_rank() * shard.numel(), shard.numel())
