"""The overflow check: what an engine does with a non-finite gradient, and how it goes on."""

import math
import random
from dataclasses import replace

from harness.checks.bench import Bench
from harness.checks.examiner import ExaminedStep, Examiner
from harness.checks.poison import Poison, Trap
from harness.checks.training import Training, training
from harness.judge.snapshot import Snapshot, unchanged_figures, was_skipped
from harness.judge.tensors import all_finite, holds
from harness.judge.trace import Moment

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


def check_overflow(bench: Bench) -> None:
    first, *others = poisons(bench.case.seed)
    bench.trace.required.add(("overflow", ""))
    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        examiner = Examiner(run)
        if run.recipe.skips_nonfinite:
            _skips_and_recovers(examiner, [first, *others])
            return
        trap = Trap(run, 3, first)
        examiner.step()
        examiner.step()
        examiner.finish()
        _spreads_alike(run, examiner.state, trap)
    # The weights are ruined, so each further value needs an engine of its own.
    for poison in others:
        with training(bench, growth_interval=GROWTH_INTERVAL) as run:
            _spreads_alike(run, run.snapshot(Moment(0, "start")), Trap(run, 1, poison))


def _skips_and_recovers(examiner: Examiner, poisons: list[Poison]) -> None:
    run = examiner.run
    # Before the optimizer has any state, and then twice in a row.
    steps = (1, 3, 4)
    traps = {step: Trap(run, step, poison) for step, poison in zip(steps, poisons, strict=True)}
    for step in range(1, 6):
        if step in traps:
            traps[step].spring()
            _must_have_skipped(examiner, str(traps[step]))
        else:
            examiner.step("after overflow")

    skip_a_nan_loss(examiner)
    if examiner.case.precision == "fp16":
        run.step(examiner.steps_taken + 1, OVERFLOWING_LOSS_WEIGHT)
        _must_have_skipped(examiner, "gradients too large for fp16")
    # Far enough for the scale to grow, and for one step at the new scale.
    for _ in range(GROWTH_INTERVAL + 1):
        examiner.step("after overflow")
    examiner.finish()


def skip_a_nan_loss(examiner: Examiner) -> ExaminedStep:
    placement = examiner.run.engine.placement
    loss_weight = math.nan if placement.data_rank == placement.data_size - 1 else 1.0
    report = examiner.run.step(examiner.steps_taken + 1, loss_weight)
    _must_have_skipped(examiner, "a NaN loss on the last replica")
    return ExaminedStep(loss_weight, report, examiner.state)


def _must_have_skipped(examiner: Examiner, description: str) -> None:
    moment = Moment(examiner.steps_taken + 1, "overflow")
    after = examiner.run.snapshot(moment)
    cause = f"the step was not skipped, with {description}"
    figures = unchanged_figures(examiner.state, after, cause)
    figures.append(holds("overflow", "", not any(figure.error for figure in figures), cause))
    examiner.trace.figures.append((moment, figures))
    examiner.advance(moment, after, overflowed=True)


def _spreads_alike(run: Training, before: Snapshot, trap: Trap) -> None:
    """The snapshot's own comparisons show whether all ranks hold the value in the same places."""
    moment, trace = Moment(trap.step, "overflow"), run.bench.trace
    trap.spring()
    after = run.snapshot(moment)
    if was_skipped(before, after):
        trace.notes.append("the engine skipped a non-finite step, which it does not promise")
        shows = True
    else:
        trace.notes.append("unprotected: a non-finite gradient reaches the weights")
        shows = not all_finite([after.masters[trap.name]])
    cause = f"{trap}, was neither skipped nor seen in that tensor"
    trace.figures.append((moment, [holds("overflow", "", shows, cause)]))
