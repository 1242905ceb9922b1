"""torch's DistributedDataParallel, under autocast."""

import contextlib
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from harness.engines.optimizer_names import optimizer_order, state_by_name
from harness.engines.protocol import Checkpoint, Job, OptimizerState, Tensors
from harness.engines.recipe import DTYPES, Recipe
from harness.engines.torch_loop import TorchLoop

TINY_BUCKET_MB = 2**-12  # 256 bytes, so that even the smallest model fills several


class DDP(TorchLoop):
    name = "ddp"

    model: DistributedDataParallel

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.recipe = Recipe(
            compute=DTYPES[job.case.precision],
            autocast=job.case.precision != "fp32",
            reduction=torch.float32,
            accumulation=torch.float32,
            buffers=torch.float32,
            broadcasts_buffers=True,
            skips_nonfinite=job.case.precision == "fp16",
        )
        self.model = DistributedDataParallel(
            job.model, bucket_cap_mb=TINY_BUCKET_MB, find_unused_parameters=job.traits.unused
        )
        self._order = optimizer_order(job.optimizer, job.model)
        self.use_optimizer(job.optimizer.build(job.model.named_parameters()))

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.model.no_sync()

    def masters(self) -> Tensors:
        return dict(self.job.model.named_parameters())

    def optimizer_state(self) -> OptimizerState:
        return state_by_name(self.optimizer.state_dict(), self._order)

    def working_weights(self) -> Tensors:
        return dict(self.job.model.named_parameters(remove_duplicate=False))

    def save(self, directory: Path) -> None:
        if self.job.env.rank == 0:
            state = {"model": self.job.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state | self.loop_state(), directory / "state.pt")

    def load(self, directory: Path) -> None:
        state = torch.load(directory / "state.pt", "cpu", weights_only=True)
        self.job.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.load_loop_state(state)

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        state = torch.load(directory / "state.pt", "cpu", weights_only=True)
        return Checkpoint(state["model"], state_by_name(state["optimizer"], self._order))
