"""The overflow check: what an engine does with a non-finite gradient, and how it goes on."""

import math
import random

from harness.checks.bench import Bench
from harness.checks.examiner import Examiner
from harness.checks.poison import Planted, Poison, poisoned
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
    return [Poison(*fields) for fields in zip(values, *places, strict=True)]


def check_overflow(bench: Bench) -> None:
    first, *others = poisons(bench.case.seed)
    bench.trace.required.add(("overflow", ""))
    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        examiner = Examiner(run)
        if run.recipe.skips_nonfinite:
            _skips_and_recovers(examiner, first, *others)
            return
        examiner.step()
        examiner.step()
        examiner.finish()
        _spreads_alike(run, 3, examiner.state, first)
    # The weights are ruined, so each further value needs an engine of its own.
    for poison in others:
        with training(bench, growth_interval=GROWTH_INTERVAL) as run:
            _spreads_alike(run, 1, run.snapshot(Moment(0, "start")), poison)


def _skips_and_recovers(examiner: Examiner, first: Poison, second: Poison, third: Poison) -> None:
    case, rank = examiner.case, examiner.run.bench.env.rank
    _skips_poison(examiner, first)  # before the optimizer has any state
    examiner.step("after overflow")
    _skips_poison(examiner, second)
    _skips_poison(examiner, third)
    examiner.step("after overflow")

    placement = examiner.run.engine.placement
    last_replica = placement.data_rank == placement.data_size - 1
    _skips_loss(examiner, math.nan if last_replica else 1.0, "a NaN loss on the last replica")
    if case.precision == "fp16":
        _skips_loss(examiner, OVERFLOWING_LOSS_WEIGHT, "gradients too large for fp16")
    # Far enough for the scale to grow, and for one step at the new scale.
    for _ in range(GROWTH_INTERVAL + 1):
        examiner.step("after overflow")
    examiner.finish()
    if rank == 0:
        examiner.trace.notes.append("protected: the engine is to skip a non-finite step")


def _skips_poison(examiner: Examiner, poison: Poison) -> None:
    moment = Moment(examiner.steps_taken + 1, "overflow")
    _was_skipped(examiner, moment, _poisoned_step(examiner.run, moment, poison).description)


def _skips_loss(examiner: Examiner, loss_weight: float, description: str) -> None:
    moment = Moment(examiner.steps_taken + 1, "overflow")
    examiner.run.step(moment.step, loss_weight)
    _was_skipped(examiner, moment, description)


def _was_skipped(examiner: Examiner, moment: Moment, description: str) -> None:
    after = examiner.run.snapshot(moment)
    cause = f"the step was not skipped, with {description}"
    figures = unchanged_figures(examiner.state, after, cause)
    figures.append(holds("overflow", "", not any(figure.error for figure in figures), cause))
    examiner.trace.figures.append((moment, figures))
    examiner.advance(moment, after, overflowed=True)


def _spreads_alike(run: Training, step: int, before: Snapshot, poison: Poison) -> None:
    """The snapshot's own comparisons show whether all ranks hold the value in the same places."""
    moment, trace = Moment(step, "overflow"), run.bench.trace
    planted = _poisoned_step(run, moment, poison)
    after = run.snapshot(moment)
    if was_skipped(before, after):
        trace.notes.append("the engine skipped a non-finite step, which it does not promise")
        shows = True
    else:
        trace.notes.append("unprotected: a non-finite gradient reaches the weights")
        shows = not all_finite([after.masters[planted.name]])
    cause = f"{planted.description}, was neither skipped nor seen in that tensor"
    trace.figures.append((moment, [holds("overflow", "", shows, cause)]))


def _poisoned_step(run: Training, moment: Moment, poison: Poison) -> Planted:
    with poisoned(run, moment.step, poison) as planted:
        run.step(moment.step)
    if not run.on_any_rank(planted.fired):
        raise RuntimeError(f"could not plant {planted.description}: no backward pass reached it")
    return planted
