"""LowLevelZeroOptimizer, which splits each padded, flat parameter evenly over its ranks."""

from collections.abc import Iterator
from typing import Any

import torch

from harness.engines.colossalai.readers.wrapper import WrapperReader
from harness.engines.reader import Held, ShardEnds, Span
from harness.judge.slices import Region


class ZeroReader(WrapperReader):
    def __init__(self, model: Any, optimizer: Any) -> None:
        names = ("mixed_precision_mixin", "mixed_precision")
        scaling = next((vars(optimizer)[name] for name in names if name in vars(optimizer)), None)
        super().__init__(model.unwrap(), optimizer, scaling)

    def region_of(self, name: str) -> Region:
        """What this rank's module holds of a parameter."""
        return Region.whole(self.parameters[name].shape)

    def spans(self) -> Iterator[Span]:
        for name, start, shard in self._shards():
            yield Span(name, self.region_of(name).part(start, shard.numel()), shard)

    def shard_ends(self) -> ShardEnds:
        return {name: (start, start + shard.numel() - 1) for name, start, shard in self._shards()}

    def _shards(self) -> Iterator[tuple[str, int, Any]]:
        """Each master, with its start in what the module holds."""
        # The hybrid plugin's other optimizers split nothing, and in fp32 keep no masters.
        stores = getattr(self.wrapper, "pid_to_bucket_store", {})
        masters = self.wrapper.get_working_to_master_map() or {}
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                shard = masters.get(id(parameter), parameter)
                rank = int(stores[id(parameter)].local_rank) if stores else 0
                yield name, rank * shard.numel(), shard

    def working_weights(self) -> Held:
        self.await_weights()
        return super().working_weights()

    def await_weights(self) -> None:
        """Lets `overlap_allgather`'s transfers land, and leaves the engine its handles."""
        for parameter in self.parameters.values():
            if (handle := getattr(parameter, "_all_gather_handle", None)) is None:
                continue
            if parameter.is_cuda:  # where wait() would order the stream for the engine too
                torch.cuda.synchronize()
            else:
                handle.wait()
