"""Megatron's distributed checkpoints, saved and loaded as its training script does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.case import Options


class Checkpoints:
    """The format `torch_dist`. `extra` is plain data that is saved beside the engine's."""

    def __init__(self, chunks: Sequence[Any], optimizer: Any, options: Options) -> None:
        from megatron.core.utils import unwrap_model

        self.chunks, self.optimizer, self.options = chunks, optimizer, options
        self.models = unwrap_model(list(chunks))

    def save(self, directory: Path, extra: dict[str, Any]) -> None:
        from megatron.core import dist_checkpointing

        dist_checkpointing.save(self._state() | extra, str(directory))

    def load(self, directory: Path, extra: dict[str, Any]) -> dict[str, Any]:
        """Returns all that it loaded."""
        loaded = self._load_into_model(self._state(is_loading=True) | extra, directory)
        self.optimizer.load_state_dict(loaded["optimizer"])
        return loaded

    def load_weights(self, directory: Path) -> None:
        self._load_into_model(self._model_state(), directory)
        self.optimizer.reload_model_params()

    def _load_into_model(self, wanted: dict[str, Any], directory: Path) -> dict[str, Any]:
        from megatron.core import dist_checkpointing

        loaded = dist_checkpointing.load(wanted, str(directory))
        for index, chunk in enumerate(self.chunks):
            chunk.load_state_dict(loaded[f"model{index}"])
        return loaded

    def _metadata(self) -> dict[str, Any]:
        from megatron.core import parallel_state

        metadata = {
            "singleton_local_shards": False,
            "chained_optim_avoid_prefix": True,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        if self.options["distributed_optimizer"]:
            metadata["distrib_optim_sharding_type"] = self.options["optimizer_format"]
        return metadata

    def _model_state(self) -> dict[str, Any]:
        return {
            f"model{index}": model.sharded_state_dict(metadata=self._metadata())
            for index, model in enumerate(self.models)
        }

    def _state(self, is_loading: bool = False) -> dict[str, Any]:
        state = self._model_state()
        own = self.optimizer.sharded_state_dict(state, is_loading, metadata=self._metadata())
        return state | {"optimizer": own}
