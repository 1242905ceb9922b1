"""The training loop of both FSDPs, which save through torch.distributed.checkpoint."""

import contextlib
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from harness.case import Case
from harness.engines.checkpoint_files import read_files
from harness.engines.optimizer_names import keyed_by_name, optimizer_order
from harness.engines.protocol import Checkpoint, Job
from harness.engines.reader import OptimizerState
from harness.engines.torch.drivers.loop import TorchLoop

SHARDS, SAFETENSORS, FULL, LOOP = "shards", "safetensors", "full.pt", "loop.pt"


def torch_lacks(feature: str) -> str:
    return f"torch {torch.__version__} has no {feature}: pip install --upgrade torch"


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


@contextlib.contextmanager
def _raising_ordinary_errors() -> Iterator[None]:
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as error:  # a BaseException, which callers would let through
        raise RuntimeError(str(error)) from error


class DistributedCheckpointLoop(TorchLoop):
    """Its own form is sharded. As safetensors, the model is saved apart from the optimizer."""

    # Pipeline stages number their parameter groups alike, so they must key them by parameter.
    flatten_optimizer_state = False

    @classmethod
    def unsupported(cls, case: Case) -> str | None:
        if case.checkpoint_form != "safetensors":
            return None
        from torch.distributed import checkpoint

        writer = getattr(checkpoint, "HuggingFaceStorageWriter", None)
        if writer is None or "enable_consolidation" not in inspect.signature(writer).parameters:
            return torch_lacks("HuggingFaceStorageWriter that consolidates")
        return None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._form = job.case.checkpoint_form
        self._order = optimizer_order(job.optimizer, job.model)

    def _options(self, full: bool) -> Any:
        from torch.distributed.checkpoint.state_dict import StateDictOptions

        flatten = self.flatten_optimizer_state
        return StateDictOptions(full_state_dict=full, flatten_optimizer_state_dict=flatten)

    def _state(self, full: bool = False) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.model, self.optimizer, options=self._options(full))
        return {"model": model, "optimizer": optimizer}

    def _set_state(self, state: dict[str, Any], full: bool = False) -> None:
        from torch.distributed.checkpoint.state_dict import set_state_dict

        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self._options(full),
        )

    @_raising_ordinary_errors()
    def save(self, directory: Path) -> None:
        checkpoint: Any = torch.distributed.checkpoint
        state = self._state(full=self._form == "full")
        if self._form == "safetensors":
            writer = checkpoint.HuggingFaceStorageWriter(
                str(directory / SAFETENSORS), save_distributed=True, enable_consolidation=True
            )
            checkpoint.save(state.pop("model"), storage_writer=writer)
        if self._form != "full":
            checkpoint.save(state, checkpoint_id=directory / SHARDS)
        elif self.job.env.rank == 0:
            torch.save(state, directory / FULL)
        if self.job.env.rank == 0:
            torch.save(self.loop_state(), directory / LOOP)
        self.save_generator(directory)

    @_raising_ordinary_errors()
    def load(self, directory: Path) -> None:
        if self._form == "full":
            self._set_state(torch.load(directory / FULL, "cpu", weights_only=True), full=True)
        else:
            self._set_state(self._load_shards(directory))
        self.load_loop_state(torch.load(directory / LOOP, weights_only=True))
        self.load_generator(directory)

    def _load_shards(self, directory: Path) -> dict[str, Any]:
        checkpoint: Any = torch.distributed.checkpoint
        state, apart = self._state(), {}
        if self._form == "safetensors":
            apart["model"] = state.pop("model")
            reader = checkpoint.HuggingFaceStorageReader(str(directory / SAFETENSORS))
            checkpoint.load(apart["model"], storage_reader=reader)
        checkpoint.load(state, checkpoint_id=directory / SHARDS)
        return state | apart

    def load_plain(self, file: Path) -> None:
        state = torch.load(file, "cpu", weights_only=True)
        state["optimizer"] = keyed_by_name(state["optimizer"], self._order)
        self._set_state(state, full=True)

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        if self._form == "full":
            state = torch.load(directory / FULL, "cpu", weights_only=True)
        else:
            state = read_shards(directory / SHARDS)
        if self._form == "safetensors":
            state["model"] = read_files((directory / SAFETENSORS).glob("*.safetensors"))
        saved = state["optimizer"]
        by_name = _unflatten(saved) if self.flatten_optimizer_state else saved.get("state", {})
        return Checkpoint(state["model"], by_name)
