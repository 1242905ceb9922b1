"""DDP left to train on its own weights, for the loose judge. Each rank steps its slices."""

import math

import torch

from harness.judge.calibrated import clip_factor
from harness.judge.holders import Spread
from harness.judge.loose import loose_figures
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import Tensors
from harness.judge.trace import Figure
from harness.reference.baseline import Baseline, BaselineResult
from harness.reference.gradient_sums import whole_norms
from harness.reference.replica import Start


class FreeRunningDDP:
    def __init__(self, start: Snapshot, baseline: Baseline) -> None:
        self._baseline, self._setup = baseline, baseline.setup
        self._loss_scale, self._buffers = start.loss_scale, start.buffers
        self._holders = start.holders.without_replicas()
        self._masters = {name: start.masters[name].clone() for name in self._holders.own}
        names = [name for name in self._setup.layout.trainable if name in self._masters]
        self._trained = {name: self._masters[name].detach().requires_grad_() for name in names}
        self._optimizer = self._setup.plan.build(self._trained.items()) if names else None
        self._scheduler = self._optimizer and self._setup.plan.scheduler(self._optimizer)

    def step(
        self,
        number: int,
        loss_weight: float,
        losses: list[float],
        after: Snapshot,
        ddp: BaselineResult | None = None,
    ) -> list[Figure]:
        """Takes the step that the engine just took, and compares where the two are now.

        `ddp` is DDP's pass over this step, if the caller has made it from the same weights.
        """
        if ddp is None:
            start = Start(Spread(self._holders, self._masters), self._buffers)
            ddp = self._baseline.run(start, number, loss_weight, self._loss_scale)
        self._buffers = ddp.forward.buffers
        self._update(ddp.gradients, ddp.used)

        dtype, figures = self._setup.recipe.compute, []
        if self._setup.placement.holds_loss:
            loss = torch.tensor(sum(losses) / self._setup.context.case.accumulate)
            figures += loose_figures(
                "loss", {"": loss}, {"": torch.tensor(ddp.forward.loss)}, dtype
            )
        figures += loose_figures("masters", after.masters, self._masters, dtype)
        if after.steps:
            figures += loose_figures(
                "step", after.steps, self._state("step", after.steps), torch.float32
            )
        for key, moments in after.moments.items():
            figures += loose_figures(key, moments, self._state(key, moments), dtype)
        return figures

    def _state(self, key: str, like: Tensors) -> Tensors:
        state = self._optimizer.state if self._optimizer else {}
        return {
            name: state[weight].get(key, torch.zeros_like(like[name]))
            for name, weight in self._trained.items()
        }

    def _update(self, gradients: Tensors, used: set[str]) -> None:
        norms = whole_norms(gradients)
        if not self._optimizer or not math.isfinite(total := math.hypot(*norms.values())):
            return
        factor = clip_factor(total, self._setup.context.case.clip)
        for name, weight in self._trained.items():
            rests = self._setup.recipe.unused != "stepped" and name not in used
            weight.grad = None if rests else (factor * gradients[name].double()).to(weight.dtype)
        self._optimizer.step()
        if self._scheduler:
            self._scheduler.step()
