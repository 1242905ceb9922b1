"""Judges the gradient of a step and its update. Each rank judges slices, and all must take part."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.causes import Cause
from harness.causes.updates import frozen_parameter_changed, unused_parameter_stepped
from harness.collectives.joining import judged_on_rank_0
from harness.collectives.messages import from_all_ranks
from harness.judge import calibrated
from harness.judge.diagnosis import Evidence, gradient_cause
from harness.judge.holders import Spread
from harness.judge.merging import merged_by_tensor
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import Tensors, exact, holds
from harness.judge.trace import Figure, Moment
from harness.judge.unsharded import UnshardedReplay, WholeStep
from harness.judge.update import MEAN, UpdateRule, recover, recover_from_mean, update_figures
from harness.judge.verdict import shortlist
from harness.reference.expectation import Expectation
from harness.training.engine_run import EngineRun
from harness.training.given_gradients import GivenGradients

# A cause is looked for in the first wrong tensors, up to this many elements in all.
EVIDENCE_ELEMENTS = 2**23


class TakenStep(NamedTuple):
    moment: Moment
    expected: Expectation
    before: Snapshot
    given: GivenGradients
    after: Snapshot
    touched: Collection[str]  # on this rank: the slices whose weights or state changed
    touched_anywhere: Collection[str]
    schedule_position: int


class BackwardJudge:
    def __init__(self, run: EngineRun, replayed: Any = None) -> None:
        """`replayed` is the state of the replay whose run this one goes on with."""
        self._run, self._trace = run, run.context.trace
        self.replay = UnshardedReplay(run.plan.build, run.plan.scheduler, replayed)
        self._previous_truth: Tensors = {}

    def remember(self, truth: Tensors) -> None:
        """It only names a cause, so a heavy model's may be coarse."""
        if self._run.context.traits.heavy:
            truth = {
                name: gradient.bfloat16()
                for name, gradient in truth.items()
                if self._run.layout.shapes[name].numel() <= EVIDENCE_ELEMENTS
            }
        self._previous_truth = truth

    def figures(self, step: TakenStep) -> list[Figure]:
        run, before, after = self._run, step.before, step.after
        resting, judged = self._resting(step), before.holders.judged
        moving = [name for name in run.layout.trainable if name not in resting]
        settings = {name: run.plan.settings(name, step.schedule_position) for name in moving}
        rule = UpdateRule(
            run.plan.optimizer_class, settings, run.recipe.masters, run.recipe.optimizer_state
        )
        used, rounding = self._gradients([name for name in moving if name in judged], step, rule)
        gradients = calibrated.gradient_figures(used, rounding, step.expected.reference)
        decay = {n: rule.coupled_decay(n) for n in rounding if run.state_keys}
        cause = self._cause(gradients, used, decay, step)
        if run.state_keys:
            updates = update_figures(used, before, after, rule)
        else:
            updates = self._replayed(used, step)
        frozen = {n: before.masters[n] for n in judged if n not in run.layout.trainable}
        return [
            *(figure._replace(cause=cause) for figure in gradients),
            # A first moment says nothing more of a gradient that was recovered from it.
            *(f for f in updates if f.quantity != "first moment" or f.tensor not in rounding),
            *exact(
                "frozen parameter",
                after.masters,
                frozen,
                frozen_parameter_changed(),
                before.holders.partial,
            ),
            *(
                holds(
                    "unused parameter", name, name not in step.touched, unused_parameter_stepped()
                )
                for name in resting
                if name in judged
            ),
        ]

    def _resting(self, step: TakenStep) -> list[str]:
        """The parameters that the optimizer is to leave alone."""
        run = self._run
        unused = [name for name in run.layout.trainable if name not in step.expected.used]
        resting = {
            "untouched": unused,
            "either": [name for name in unused if name not in step.touched_anywhere],
            "stepped": [],
        }[run.recipe.unused]
        if stepped := tuple(name for name in unused if name not in resting):
            self._trace.notes.append(
                "unlike DDP, the engine steps a parameter that no rank used, with a zero gradient"
                + ("" if run.context.traits.varies else f": {shortlist(stepped)}")
            )
        return resting

    def _gradients(
        self, names: list[str], step: TakenStep, rule: UpdateRule
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Those that the engine used, and the rounding of any that had to be recovered."""
        used, rounding, plan = {}, {}, self._run.plan
        for name in names:
            if name in step.given.values:
                used[name] = step.given.values[name]
            elif self._run.state_keys:
                used[name], rounding[name] = recover(name, step.before, step.after, rule)
            elif (mean := plan.momentum_of(name)) and name in step.after.moments.get(MEAN, ()):
                truth = step.expected.reference.gradients[name]
                used[name], rounding[name] = recover_from_mean(
                    name, step.before, step.after, truth, *mean
                )
            elif name not in step.touched:
                used[name] = torch.zeros_like(step.before.masters[name])
        if any(name in step.touched for name in rounding):
            note = (
                "no optimizer was given the final gradient, so it was recovered from the momentum"
            )
            self._trace.notes.append(note)
        if len(used) < len(names):
            self._trace.doubts.append("the engine steps weights without the model's optimizer")
        return used, rounding

    def _cause(
        self, own: list[Figure], used: Tensors, decay: dict[str, float], step: TakenStep
    ) -> Cause | None:
        reference, holders = step.expected.reference, step.before.holders
        whole = merged_by_tensor(figure for figures in from_all_ranks(own) for figure in figures)
        errors = {figure.tensor: figure.error for figure in whole}
        bounds = {figure.tensor: figure.bound for figure in whole}
        wrong, room = [], EVIDENCE_ELEMENTS
        for name in filter(errors.__contains__, reference.noise):
            elements = self._run.layout.shapes[name].numel()
            if not errors[name] <= bounds[name] and elements <= room:
                wrong.append(name)
                room -= elements
        if not wrong:
            return None

        def gathered(slices: Tensors) -> Tensors:
            joined = judged_on_rank_0(Spread(holders, slices), wrong)
            return (
                {name: joined[name].double() for name in wrong} if len(joined) == len(wrong) else {}
            )

        evidence = Evidence(
            used=gathered(used),
            bounds=bounds,
            truth=gathered(reference.gradients),
            clip_factor=calibrated.clip_factor(reference.true_norm, reference.clip),
            previous_truth=gathered(self._previous_truth),
            decay=gathered({n: decay[n] * step.before.masters[n] for n in wrong if n in decay}),
            shares=step.expected.shares(wrong),
            magnitudes={name: noise.magnitude for name, noise in reference.noise.items()},
            eps=reference.eps,
        )
        return from_all_ranks(gradient_cause(evidence) if evidence.used else None)[0]

    def _replayed(self, used: Tensors, step: TakenStep) -> list[Figure]:
        """On rank 0, which alone holds whole tensors for this."""
        holders, names = step.before.holders, self._run.layout.trainable
        before, gradients, after = (
            judged_on_rank_0(Spread(holders, slices), names)
            for slices in (step.before.masters, used, step.after.masters)
        )
        shards, devices = zip(*from_all_ranks((step.given.shards, step.given.device)), strict=True)
        if holders.rank > 0:
            return []
        whole = WholeStep(
            before={name: before[name] for name in names if name in before},
            gradients=gradients,
            after=after,
            schedule_position=step.schedule_position,
            given_shards={name: shape for own in shards for name, shape in own.items()},
            is_split=self._run.plan.rounds_otherwise
            or any(len(regions) > 1 for regions in holders.of.values()),
        )
        device = next(filter(None, devices), self._run.context.env.device)
        device = device if device.type == "cpu" else self._run.context.env.device
        figures, premise = self.replay.judge(whole, device)
        self._trace.premises.append((step.moment, [premise]))
        return figures
