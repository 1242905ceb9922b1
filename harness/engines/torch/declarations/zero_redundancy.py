"""ZeroRedundancyOptimizer under DDP."""

from harness.case import Case, Options
from harness.engines.rules import needs
from harness.engines.torch.declarations.ddp import DDP


class ZeroRedundancy(DDP):
    name = "zero-redundancy"
    axes = {
        "parameters_as_bucket_view": (False, True),
        "add_param_group": (False, True),
        # Those of DDP's options that decide where the gradients lie which the optimizer reads.
        **{name: DDP.axes[name] for name in ("gradient_as_bucket_view", "set_to_none")},
    }
    rules = (*needs("add_param_group", "a second group to add", {"two_groups": True}), *DDP.rules)

    @classmethod
    def options_of(cls, case: Case) -> Options:
        return {**DDP.options_of(case), **super().options_of(case)}

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        return 1
