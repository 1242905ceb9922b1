"""The checkpoint check: whether a new engine goes on exactly from what an engine saved."""

import dataclasses

import torch

from harness.checks.bench import Bench, NothingMoreToLearn
from harness.checks.examiner import ExaminedStep, Examiner
from harness.checks.overflow import skip_a_nan_loss
from harness.checks.saving import GROWTH_INTERVAL, SAVED_AFTER, Save, load, other_training, save
from harness.checks.training import Training, training
from harness.judge.saved import state_figures
from harness.judge.tensors import exact
from harness.judge.trace import Figures, Moment, Trace

SAVING_DISTURBS = "saving changed the run that saved"
# The batches that an engine trains on before it loads are none of the run's.
FIRST_SPARE_STEP = 7


def check_checkpoint(bench: Bench) -> None:
    """Two engines show that all is well. It takes a third to say whether saving is at fault."""
    trial = dataclasses.replace(bench, trace=Trace(bench.env.rank), scratch=bench.scratch / "1")
    try:
        _save_and_resume(trial)
    except NothingMoreToLearn:
        again = dataclasses.replace(bench, scratch=bench.scratch / "2")
        if _hold_both_to_a_run_that_never_saves(again):
            # A fault that does not come back is a fault all the same.
            trial.trace.doubts.append("the run could not go on to its end")
            bench.trace.earlier = trial.trace
    else:
        vars(bench.trace).update(vars(trial.trace))


def _steps_before_the_save(examiner: Examiner) -> list[ExaminedStep]:
    steps = [examiner.step() for _ in range(SAVED_AFTER - 1)]
    skips = examiner.case.resume == "after_skip"
    return [*steps, skip_a_nan_loss(examiner) if skips else examiner.step()]


def _steps_after_the_save(examiner: Examiner) -> list[ExaminedStep]:
    """Far enough for the loss scale to grow, even in an engine that counts one step late."""
    skipped = examiner.case.resume == "after_skip"
    clean_steps, situation = (0, "after overflow") if skipped else (SAVED_AFTER, "training")
    steps = [examiner.step(situation) for _ in range(clean_steps, GROWTH_INTERVAL + 1)]
    examiner.finish()
    return steps


def _save_and_resume(bench: Bench) -> None:
    """Gives up at the first sign that saving or resuming changed the course of training."""
    bench.trace.required.add(("resumed loss", ""))
    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        examiner = Examiner(run)
        _steps_before_the_save(examiner)
        saved = save(run, examiner.state)
        moment = Moment(SAVED_AFTER, "saving")
        figures = state_figures("undisturbed", run.snapshot(moment), saved.state, SAVING_DISTURBS)
        bench.trace.figures.append((moment, figures))
        if run.on_any_rank(any(figure.error for figure in figures)):
            raise NothingMoreToLearn
        later = _steps_after_the_save(examiner)
    if not _resumes_alike(bench, saved, later):
        raise NothingMoreToLearn


def _hold_both_to_a_run_that_never_saves(bench: Bench) -> bool:
    """Whether both went on as that run did."""
    bench.trace.required.add(("resumed loss", ""))
    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        examiner = Examiner(run)
        earlier = _steps_before_the_save(examiner)
        later = _steps_after_the_save(examiner)

    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        _train_to_the_save(run, earlier)
        saved = save(run, earlier[-1].after)
        undisturbed = _goes_on_alike(run, later[:1], "undisturbed", SAVING_DISTURBS)
    return _resumes_alike(bench, saved, later) and undisturbed


def _resumes_alike(bench: Bench, saved: Save, later: list[ExaminedStep]) -> bool:
    with other_training(bench) as run:
        if bench.case.resume == "used":
            _use(run)
            run.evaluate(FIRST_SPARE_STEP)
        elif run.recipe.rebuilds_buckets and bench.env.world_size > 2:
            _use(run)
            note = "loaded into an engine that had trained, because a new one sums in another order"
            bench.trace.notes.append(note)
        load(run, saved)
        cause = "the resumed run differs from the uninterrupted one, from the same visible state"
        return _goes_on_alike(run, later, "resumed", cause)


def _use(run: Training) -> None:
    """Trains until the order of summation is final, to a step count that is not the saved one."""
    for number in range(SAVED_AFTER + 1):
        run.step(FIRST_SPARE_STEP + number)


def _train_to_the_save(run: Training, uninterrupted: list[ExaminedStep]) -> None:
    for number, step in enumerate(uninterrupted, 1):
        run.step(number, step.loss_weight)
    moment = Moment(SAVED_AFTER, "repeating")
    cause = "two runs differ before any save, so none can be held to another bit for bit"
    figures = state_figures("repeated", run.snapshot(moment), uninterrupted[-1].after, cause)
    run.bench.trace.premises.append((moment, figures))
    if run.on_any_rank(any(figure.error for figure in figures)):
        raise NothingMoreToLearn


def _goes_on_alike(run: Training, steps: list[ExaminedStep], label: str, cause: str) -> bool:
    situation = "resuming" if label == "resumed" else "saving"
    record: Figures = []
    for number, step in enumerate(steps, SAVED_AFTER + 1):
        moment = Moment(number, situation)
        losses = torch.tensor(run.step(number, step.loss_weight).losses)
        expected = torch.tensor(step.report.losses)
        record.append((moment, exact(f"{label} loss", {"": losses}, {"": expected}, cause)))
    record.append((moment, state_figures(label, run.snapshot(moment), step.after, cause)))
    run.bench.trace.figures += record
    return not run.on_any_rank(any(figure.error for _, figures in record for figure in figures))
