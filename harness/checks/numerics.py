"""The numerics check: a few plain steps and an evaluation pass, under either judge."""

from harness.checks.bench import Bench
from harness.checks.cast_buffers import rounded_buffers
from harness.checks.examiner import Examiner, start_figures
from harness.checks.expectation import References
from harness.checks.free_running import FreeRunningDDP
from harness.checks.reference import Baseline
from harness.checks.team import Team
from harness.checks.training import Training, training
from harness.judge.snapshot import was_skipped
from harness.judge.tensors import holds
from harness.judge.trace import Moment

EVALUATED_BEFORE = 2


def check_numerics(bench: Bench) -> None:
    with training(bench, growth_interval=1000) as run:
        if bench.case.judge == "loose":
            _judge_loosely(run)
        else:
            _judge_calibrated(run)


def _judge_calibrated(run: Training) -> None:
    examiner = Examiner(run)
    ddp = None
    if run.bench.traits.heavy:
        run.bench.trace.notes.append("to save memory, loose_close was not run beside")
    elif run.bench.traits.remembers:  # its passes would put the baseline out of step
        run.bench.trace.notes.append("the model keeps state, so loose_close was not run beside")
    else:
        ddp = FreeRunningDDP(run, examiner.state, examiner.baseline)
    for number in range(1, run.bench.case.steps + 1):
        evaluated = number == EVALUATED_BEFORE and examiner.evaluate()
        step = examiner.step("after evaluating" if evaluated else "training")
        if ddp:
            figures = ddp.step(number, *step, examiner.last_baseline if number == 1 else None)
            run.bench.trace.loose.append((Moment(number, "training"), figures))
        del step  # or its snapshot would outlive the evaluation pass
    examiner.finish()


def _judge_loosely(run: Training) -> None:
    trace, moment = run.bench.trace, Moment(0, "start")
    trace.required |= {("loss", ""), *(("masters", name) for name in run.layout.shapes)}
    start = run.snapshot(moment)
    trace.figures.append((moment, start_figures(run, start, scales_loss=False)))
    if rounded_buffers(run):  # a free-running DDP gets them rounded too
        References(run).expect(1, start)
    team = Team.of(run.bench, run.engine.placement)
    ddp = FreeRunningDDP(run, start, Baseline(run.bench, run.recipe, team))
    for number in range(1, run.bench.case.steps + 1):
        moment, report = Moment(number, "training"), run.step(number)
        after = run.snapshot(moment)
        trace.figures.append((moment, ddp.step(number, 1.0, report, after)))
    moved = holds("the run", "", not was_skipped(start, after), "the weights never moved")
    trace.premises.append((moment, [moved]))
