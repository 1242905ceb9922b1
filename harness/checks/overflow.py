"""The overflow check: what an engine does with a non-finite gradient, and how it goes on."""

import math
import random
from dataclasses import replace

from harness.causes import Cause
from harness.causes.updates import nan_loss, overflow_lost, overflow_not_skipped, too_large_for_fp16
from harness.collectives.messages import on_any_rank
from harness.judge.snapshot import Snapshot, unchanged_figures
from harness.judge.tensors import all_finite, holds
from harness.judge.trace import Moment
from harness.reference.context import RankContext
from harness.training.engine_run import EngineRun, training
from harness.training.judged_steps import JudgedStep, JudgedSteps, touched_slices
from harness.training.poison import Poison, Trap

GROWTH_INTERVAL = 2
# With any loss scale, this takes the gradient far past what fp16 can hold.
OVERFLOWING_LOSS_WEIGHT = 2.0**40


def poisons(seed: int) -> list[Poison]:
    """Each value once; and for each place the first, the last, and one drawn by the seed."""
    draw = random.Random(seed)
    values = draw.sample([math.inf, -math.inf, math.nan], 3)
    places = [draw.sample([0.0, 1.0, draw.random()], 3) for _ in range(4)]
    drawn = [Poison(*fields) for fields in zip(values, *places, strict=True)]
    if seed % 3 != 1:
        return drawn
    # The model's very first element and its very last, which lies beside the padding.
    return [replace(p, tensor=p.element) if p.element in (0, 1) else p for p in drawn]


def check(context: RankContext) -> None:
    first, *others = poisons(context.case.seed)
    context.trace.required.add(("overflow", ""))
    with training(context, growth_interval=GROWTH_INTERVAL) as run:
        judged = JudgedSteps(run)
        if run.recipe.skips_nonfinite:
            _skips_and_recovers(judged, [first, *others])
            return
        trap = Trap(run, 3, first)
        judged.step()
        judged.step()
        judged.finish()
        _spreads_alike(run, judged.state, trap)
    del judged, trap, run  # a heavy engine must be gone before the next is built
    # The weights are ruined, so each further value needs an engine of its own.
    for poison in others:
        with training(context, growth_interval=GROWTH_INTERVAL) as run:
            _spreads_alike(run, run.snapshot(Moment(0, "start")), Trap(run, 1, poison))
        del run


def _skips_and_recovers(judged: JudgedSteps, poisons: list[Poison]) -> None:
    run = judged.run
    # Before the optimizer has any state, and then twice in a row.
    steps = (1, 3, 4)
    traps = {step: Trap(run, step, poison) for step, poison in zip(steps, poisons, strict=True)}
    for step in range(1, 6):
        if step in traps:
            traps[step].spring()
            _must_have_skipped(judged, traps[step].planted)
        else:
            judged.step("after overflow")

    skip_a_nan_loss(judged)
    if judged.case.precision == "fp16":
        run.step(judged.steps_taken + 1, OVERFLOWING_LOSS_WEIGHT)
        _must_have_skipped(judged, too_large_for_fp16())
    # Far enough for the scale to grow, and for one step at the new scale.
    for _ in range(GROWTH_INTERVAL + 1):
        judged.step("after overflow")
    judged.finish()


def skip_a_nan_loss(judged: JudgedSteps) -> JudgedStep:
    placement = judged.run.engine.placement
    loss_weight = math.nan if placement.data_rank == placement.data_size - 1 else 1.0
    report = judged.run.step(judged.steps_taken + 1, loss_weight)
    _must_have_skipped(judged, nan_loss())
    return JudgedStep(loss_weight, report)


def _must_have_skipped(judged: JudgedSteps, overflow: Cause) -> None:
    moment = Moment(judged.steps_taken + 1, "overflow")
    after = judged.run.view(moment)
    cause = overflow_not_skipped(overflow)
    figures = unchanged_figures(judged.state, after, cause)
    figures.append(holds("overflow", "", not any(figure.error for figure in figures), cause))
    judged.trace.figures.append((moment, figures))
    judged.advance(moment, after, overflowed=True)


def _spreads_alike(run: EngineRun, before: Snapshot, trap: Trap) -> None:
    """The snapshot's own comparisons show whether all ranks hold the value in the same places."""
    moment, trace = Moment(trap.step, "overflow"), run.context.trace
    trap.spring()
    after = run.view(moment)
    if not on_any_rank(bool(touched_slices(before, after))):
        trace.notes.append("the engine skipped a non-finite step, which it does not promise")
        shows = True
    else:
        trace.notes.append("unprotected: a non-finite gradient reaches the weights")
        own = [after.masters[trap.name]] if trap.name in after.holders.judged else []
        shows = on_any_rank(not all_finite(own))
    cause = overflow_lost(trap.planted)
    trace.figures.append((moment, [holds("overflow", "", shows, cause)]))
