"""torch's DistributedDataParallel, under autocast."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from harness.engines.compiling import bucket_megabytes
from harness.engines.optimizer_names import optimizer_order, state_by_name
from harness.engines.protocol import Checkpoint, Job
from harness.engines.recipe import Recipe
from harness.engines.torch.declarations import ddp as declared
from harness.engines.torch.drivers.loop import TorchLoop
from harness.workload.objective import DTYPES

# Passed only when on, so that releases from before them can run every other case.
RECENT_FLAGS = ("skip_all_reduce_unused_params", "batched_grad_copy")


class DDP(declared.DDP, TorchLoop):
    model: DistributedDataParallel

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.recipe = Recipe(
            compute=DTYPES[job.case.precision],
            autocast=job.case.precision != "fp32",
            reduction=torch.float32,
            accumulation=torch.float32,
            buffers=torch.float32,
            broadcasts_buffers=bool(self.options["broadcast_buffers"]),
            skips_nonfinite=job.case.precision == "fp16",
            rebuilds_buckets=True,
        )
        self.model = self._wrap()
        self._order = optimizer_order(job.optimizer, job.model)
        self.set_up_optimizer()

    def _wrap(self) -> DistributedDataParallel:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        options: Any = self.options
        # A static graph finds its unused parameters by itself.
        must_search = self.job.traits.unused and not options["static_graph"]
        flags: dict[str, Any] = {name: True for name in RECENT_FLAGS if options[name]}
        if not options["broadcast_buffers"]:
            flags["broadcast_buffers"] = False
        model = DistributedDataParallel(
            self.job.model,
            bucket_cap_mb=bucket_megabytes(self.job.case, options["bucket_bytes"]),
            find_unused_parameters=options["find_unused_parameters"] or must_search,
            gradient_as_bucket_view=options["gradient_as_bucket_view"],
            static_graph=options["static_graph"],
            **flags,
        )
        if options["comm_hook"] == "allreduce":
            model.register_comm_hook(None, allreduce_hook)
        return model

    def set_up_optimizer(self) -> None:
        self.use_optimizer(self.job.optimizer.build(self.job.model.named_parameters()))

    def zero_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=bool(self.options["set_to_none"]))

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.model.no_sync()

    def save(self, directory: Path) -> None:
        if self.job.env.rank == 0:
            state = {"model": self.job.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state | self.loop_state(), directory / "state.pt")
        self.save_generator(directory)

    def load(self, directory: Path) -> None:
        self.load_generator(directory)
        self.load_plain(directory / "state.pt")
        self.load_loop_state(torch.load(directory / "state.pt", "cpu", weights_only=True))

    def load_plain(self, file: Path) -> None:
        state = torch.load(file, "cpu", weights_only=True)
        self.job.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        state = torch.load(directory / "state.pt", "cpu", weights_only=True)
        return Checkpoint(state["model"], state_by_name(state["optimizer"], self._order))
