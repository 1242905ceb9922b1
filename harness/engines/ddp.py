"""torch's DistributedDataParallel, under autocast."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from harness.case import Case
from harness.engines.optimizer_names import optimizer_order, state_by_name
from harness.engines.protocol import Checkpoint, Job, OptimizerState, Tensors
from harness.engines.recipe import DTYPES, CheckpointOffer, Recipe
from harness.engines.torch_loop import TorchLoop
from harness.workload.traits import ModelTraits

# The default is so small that even the smallest model fills several buckets.
BUCKET_BYTES = (256, 25 * 2**20)
# Passed only when on, so that releases from before them can run every other case.
RECENT_FLAGS = ("skip_all_reduce_unused_params", "batched_grad_copy")


def reentrant_refusal(case: Case, traits: ModelTraits, searches: bool = False) -> str | None:
    """From DistributedDataParallel's docs, for any engine that wraps a model in it."""
    if case.recompute and traits.reentrant and (searches or traits.unused or traits.reused):
        return "DDP takes reentrant checkpointing only if every parameter is used exactly once"
    return None


class DDP(TorchLoop):
    name = "ddp"
    axes = {
        "bucket_bytes": BUCKET_BYTES,
        "gradient_as_bucket_view": (False, True),
        "static_graph": (False, True),
        "broadcast_buffers": (True, False),
        "find_unused_parameters": (False, True),
        "skip_all_reduce_unused_params": (False, True),
        "batched_grad_copy": (False, True),
        "comm_hook": ("none", "allreduce"),
        "set_to_none": (True, False),
    }

    model: DistributedDataParallel

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        options = cls.options_of(case)
        for name in ("static_graph", "skip_all_reduce_unused_params"):
            if options[name] and traits.varies:
                return f"{name} needs every batch to use the same parameters"
        if not options["set_to_none"] and traits.varies:
            return "zeroed gradients step an unused parameter only if it was used before"
        searches = bool(options["find_unused_parameters"])
        return None if options["static_graph"] else reentrant_refusal(case, traits, searches)

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        skips = case.precision == "fp16"
        return CheckpointOffer(after_skip=skips, from_torch=True, other_world_size=True)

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
        self.use_optimizer(self.build_optimizer())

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
            bucket_cap_mb=options["bucket_bytes"] / 2**20,
            find_unused_parameters=options["find_unused_parameters"] or must_search,
            gradient_as_bucket_view=options["gradient_as_bucket_view"],
            static_graph=options["static_graph"],
            **flags,
        )
        if options["comm_hook"] == "allreduce":
            model.register_comm_hook(None, allreduce_hook)
        return model

    def build_optimizer(self) -> torch.optim.Optimizer:
        return self.job.optimizer.build(self.job.model.named_parameters())

    def zero_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=bool(self.options["set_to_none"]))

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
        self.load_plain(directory / "state.pt")
        self.load_loop_state(torch.load(directory / "state.pt", "cpu", weights_only=True))

    def load_plain(self, file: Path) -> None:
        state = torch.load(file, "cpu", weights_only=True)
        self.job.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def read_checkpoint(self, directory: Path) -> Checkpoint:
        state = torch.load(directory / "state.pt", "cpu", weights_only=True)
        return Checkpoint(state["model"], state_by_name(state["optimizer"], self._order))
