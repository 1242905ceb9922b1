"""What one engine was set up to train, which the references repeat without it."""

from dataclasses import dataclass

from torch import Tensor

from harness.engines.recipe import Placement, Recipe
from harness.judge.snapshot import ParameterLayout
from harness.reference.casts import cast_inputs, takes_label_as_input
from harness.reference.context import RankContext
from harness.workload.objective import Batch
from harness.workload.optimizer import OptimizerPlan

# Each seed reads the loader from another place.
BATCHES_BETWEEN_SEEDS = 37


@dataclass(frozen=True)
class Setup:
    context: RankContext
    recipe: Recipe
    placement: Placement
    layout: ParameterLayout
    plan: OptimizerPlan
    initial_buffers: dict[str, Tensor]

    def batches(self, step: int) -> list[Batch]:
        """This rank's micro-batches. No two steps, and no two data-parallel ranks, share one."""
        case, model, device = self.context.case, self.context.model, self.context.env.device
        turn = (step - 1) * self.placement.data_size + self.placement.data_rank
        first = case.seed * BATCHES_BETWEEN_SEEDS + turn * case.accumulate
        batches = model.batches_on(device, range(first, first + case.accumulate))
        label_too = takes_label_as_input(model, device, self.recipe, case.engine)
        return [cast_inputs(batch, self.recipe, label_too) for batch in batches]
