"""DDP left to train on its own weights, for the loose judge."""

import torch

from harness.checks.reference import Baseline
from harness.checks.training import StepReport, Training
from harness.judge.calibrated import Pass, clip_factor
from harness.judge.loose import loose_figures
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import all_finite
from harness.judge.trace import Figure


class FreeRunningDDP:
    def __init__(self, run: Training, start: Snapshot, baseline: Baseline) -> None:
        self._run = run
        self._baseline = baseline
        self._loss_scale = start.loss_scale
        self._buffers = start.buffers
        self._masters = {
            name: weight.clone().requires_grad_(name in run.layout.trainable)
            for name, weight in start.masters.items()
        }
        self._optimizer = run.plan.build(self._masters.items())
        self._scheduler = run.plan.scheduler(self._optimizer)

    def step(
        self,
        number: int,
        loss_weight: float,
        report: StepReport,
        after: Snapshot,
        ddp: Pass | None = None,
    ) -> list[Figure]:
        """Takes the step that the engine just took, and compares where the two are now.

        `ddp` is DDP's pass over this step, if the caller has made it from the same weights.
        """
        run = self._run
        if ddp is None:
            self._baseline.load(self._masters, self._buffers)
            ddp = self._baseline.run(run.batches(number), loss_weight, self._loss_scale).result
        self._buffers = ddp.buffers
        if self._baseline.team.computes and all_finite(ddp.gradients.values()):
            self._update(ddp.gradients)

        dtype, figures = run.recipe.compute, []
        if run.engine.placement.holds_loss:
            loss = torch.tensor(sum(report.losses) / run.bench.case.accumulate)
            figures += loose_figures("loss", {"": loss}, {"": torch.tensor(ddp.loss)}, dtype)
        if run.bench.env.rank == 0:  # checksums hold the other ranks to rank 0
            state = {name: self._optimizer.state[weight] for name, weight in self._masters.items()}
            moments, steps = run.sorted_state(state)
            figures += loose_figures("masters", after.masters, self._masters, dtype)
            figures += loose_figures("step", after.steps, steps, torch.float32)
            for key, expected in moments.items():
                figures += loose_figures(key, after.moments[key], expected, dtype)
        return figures

    def _update(self, gradients: dict[str, torch.Tensor]) -> None:
        factor = clip_factor(gradients, self._run.bench.case.clip)
        for name, gradient in gradients.items():
            rests = self._run.recipe.unused != "stepped" and not gradient.any()
            weight = self._masters[name]
            weight.grad = None if rests else (factor * gradient.double()).to(weight.dtype)
        self._optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()
