"""The numerics check: a few plain steps and an evaluation pass, under either judge."""

from harness.causes.premises import weights_never_moved
from harness.collectives.messages import on_any_rank
from harness.judge.tensors import holds
from harness.judge.trace import Moment
from harness.reference.baseline import Baseline
from harness.reference.cast_buffers import rounded_buffers
from harness.reference.computing_ranks import ComputingRanks
from harness.reference.context import RankContext
from harness.reference.expectation import Expectations
from harness.reference.free_running import FreeRunningDDP
from harness.training.engine_run import EngineRun, training
from harness.training.judged_steps import JudgedSteps, touched_slices
from harness.training.start import start_figures

EVALUATED_BEFORE = 2


def check(context: RankContext) -> None:
    with training(context, growth_interval=1000) as run:
        if context.case.judge == "loose":
            _judge_loosely(run)
        else:
            _judge_calibrated(run)


def _judge_calibrated(run: EngineRun) -> None:
    judged = JudgedSteps(run)
    traits, ddp = run.context.traits, None
    # A model that keeps state would put the baseline out of step.
    if run.context.loose_beside and not (traits.heavy or traits.remembers or run.plan.is_replayed):
        ddp = FreeRunningDDP(judged.state, judged.baseline)
    for number in range(1, run.context.case.steps + 1):
        evaluated = number == EVALUATED_BEFORE and judged.evaluate()
        step = judged.step("after evaluating" if evaluated else "training")
        if ddp:
            made = judged.last_baseline if number == 1 else None
            figures = ddp.step(number, step.loss_weight, step.report.losses, judged.state, made)
            run.context.trace.loose.append((Moment(number, "training"), figures))
    judged.finish()


def _judge_loosely(run: EngineRun) -> None:
    trace, moment = run.context.trace, Moment(0, "start")
    start = run.snapshot(moment)
    trace.required |= {("loss", ""), *(("masters", name) for name in start.holders.of)}
    trace.figures.append((moment, start_figures(run, start, scales_loss=False)))
    if rounded_buffers(run.setup):  # a free-running DDP gets them rounded too
        Expectations(run.setup).expect(1, start)
    ddp = FreeRunningDDP(start, Baseline(run.setup, ComputingRanks.of(run.setup)))
    for number in range(1, run.context.case.steps + 1):
        moment, report = Moment(number, "training"), run.step(number)
        after = run.view(moment)
        trace.figures.append((moment, ddp.step(number, 1.0, report.losses, after)))
    moved = holds(
        "the run", "", on_any_rank(bool(touched_slices(start, after))), weights_never_moved()
    )
    trace.premises.append((moment, [moved]))
