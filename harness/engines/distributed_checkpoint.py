"""The training loop of both FSDPs, which save through torch.distributed.checkpoint."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from harness.engines.protocol import Checkpoint, OptimizerState
from harness.engines.torch_loop import TorchLoop

SHARDS = "shards"


def _unflatten(flat: dict[str, Any]) -> OptimizerState:
    state: OptimizerState = {}
    for path, value in flat.items():
        if path.startswith("state."):
            name, _, key = path.removeprefix("state.").rpartition(".")
            state.setdefault(name, {})[key] = value
    return state


def read_shards(directory: Path) -> dict[str, Any]:
    """A distributed checkpoint as whole tensors. One rank may call this alone."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.TemporaryDirectory() as scratch:
        dcp_to_torch_save(directory, Path(scratch) / "whole.pt")
        return torch.load(Path(scratch) / "whole.pt", "cpu", weights_only=True)


class DistributedCheckpointLoop(TorchLoop):
    # Pipeline stages number their parameter groups alike, so they must key them by parameter.
    flatten_optimizer_state = False

    def _state_dict_options(self) -> Any:
        from torch.distributed.checkpoint.state_dict import StateDictOptions

        return StateDictOptions(flatten_optimizer_state_dict=self.flatten_optimizer_state)

    def _sharded_state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(
            self.model, self.optimizer, options=self._state_dict_options()
        )
        return {"model": model, "optimizer": optimizer}

    def _loop_file(self, directory: Path) -> Path:
        return directory / f"loop_{self.job.env.rank}.pt"

    def save(self, directory: Path) -> None:
        from torch.distributed.checkpoint.state_dict_saver import save

        save(self._sharded_state(), checkpoint_id=directory / SHARDS)
        torch.save(self.loop_state(), self._loop_file(directory))

    def load(self, directory: Path) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict import set_state_dict
        from torch.distributed.checkpoint.state_dict_loader import load

        state = self._sharded_state()
        try:
            load(state, checkpoint_id=directory / SHARDS)
        except CheckpointException as error:  # a BaseException, which callers would let through
            raise RuntimeError(str(error)) from error
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self._state_dict_options(),
        )
        self.load_loop_state(torch.load(self._loop_file(directory), weights_only=True))

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        state = read_shards(directory / SHARDS)
        saved = state["optimizer"]
        by_name = _unflatten(saved) if self.flatten_optimizer_state else saved.get("state", {})
        return Checkpoint(state["model"], by_name)
