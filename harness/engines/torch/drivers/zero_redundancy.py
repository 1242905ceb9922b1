"""torch's ZeroRedundancyOptimizer under DDP: each rank steps whole parameters of its own."""

from pathlib import Path
from typing import Any

from harness.engines.torch.declarations import zero_redundancy as declared
from harness.engines.torch.drivers.ddp import DDP


class ZeroRedundancy(declared.ZeroRedundancy, DDP):
    optimizer: Any

    def set_up_optimizer(self) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        plan = self.job.optimizer
        groups = plan.groups(self.job.model.named_parameters())
        at_first = 1 if self.options["add_param_group"] else len(groups)
        optimizer = ZeroRedundancyOptimizer(
            groups[:at_first],
            plan.construct,  # type: ignore[arg-type]
            parameters_as_bucket_view=bool(self.options["parameters_as_bucket_view"]),
            **plan.defaults,
        )
        for group in groups[at_first:]:
            optimizer.add_param_group(group)
        self.use_optimizer(optimizer)

    def save(self, directory: Path) -> None:
        self.optimizer.consolidate_state_dict(to=0)
        super().save(directory)
