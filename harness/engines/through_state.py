"""For an adapter that leaves the reading of its engine's state to an object of its own."""

from typing import Any

from harness.engines.protocol import OptimizerState, ShardEnds, Tensors


class ReadsThroughState:
    _state: Any

    def masters(self) -> Tensors:
        return self._state.masters()

    def optimizer_state(self) -> OptimizerState:
        return self._state.optimizer_state()

    def working_weights(self) -> Tensors:
        return self._state.working_weights()

    def shard_ends(self) -> ShardEnds:
        return self._state.shard_ends()

    def loss_scale(self) -> float:
        return self._state.loss_scale()

    def set_aside(self) -> dict[str, Any]:
        return self._state.set_aside()

    def put_back(self, part: str, kept: Any) -> None:
        self._state.put_back(part, kept)
