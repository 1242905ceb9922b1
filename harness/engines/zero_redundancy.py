"""torch's ZeroRedundancyOptimizer under DDP: each rank steps whole parameters of its own."""

from pathlib import Path
from typing import Any

import torch

from harness.case import Case
from harness.engines.all_ranks import from_all_ranks
from harness.engines.ddp import DDP
from harness.engines.protocol import OptimizerState
from harness.workload.optimizer import TORCH_OPTIMIZERS
from harness.workload.traits import ModelTraits

# Those of DDP's options that decide where the gradients lie which the optimizer reads.
DDP_AXES = ("gradient_as_bucket_view", "set_to_none")


class ZeroRedundancy(DDP):
    name = "zero-redundancy"
    axes = {
        "parameters_as_bucket_view": (False, True),
        "add_param_group": (False, True),
        **{name: DDP.axes[name] for name in DDP_AXES},
    }

    optimizer: Any

    @classmethod
    def options_of(cls, case: Case) -> dict[str, Any]:
        return {**DDP.options_of(case), **super().options_of(case)}

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        if cls.options_of(case)["add_param_group"] and not case.two_groups:
            return "add_param_group needs a second group to add"
        return super().refusal(case, traits)

    def build_optimizer(self) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        plan = self.job.optimizer
        groups = plan.groups(self.job.model.named_parameters())
        at_first = 1 if self.options["add_param_group"] else len(groups)
        optimizer = ZeroRedundancyOptimizer(
            groups[:at_first],
            TORCH_OPTIMIZERS[plan.kind],
            parameters_as_bucket_view=bool(self.options["parameters_as_bucket_view"]),
            **plan.defaults,
        )
        for group in groups[at_first:]:
            optimizer.add_param_group(group)
        return optimizer

    def optimizer_state(self) -> OptimizerState:
        # Not through consolidate_state_dict, which also copies settings to the local optimizer.
        local = self.optimizer.optim.state
        own = {name: local[tensor] for name, tensor in self.masters().items() if local.get(tensor)}
        return {name: state for held in from_all_ranks(own) for name, state in held.items()}

    def save(self, directory: Path) -> None:
        self.optimizer.consolidate_state_dict(to=0)
        super().save(directory)
