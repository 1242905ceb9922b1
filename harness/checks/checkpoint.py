"""The checkpoint check: whether a new engine goes on exactly from what an engine saved."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch

from harness.causes import Cause
from harness.causes.checkpoints import disturbed_by_saving, resumed_run_differs
from harness.causes.dropout import dropout_not_resumed
from harness.causes.premises import runs_not_repeatable
from harness.checks.overflow import skip_a_nan_loss
from harness.collectives.messages import on_any_rank
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import exact, holds
from harness.judge.trace import Figures, Moment, Trace
from harness.reference.context import NothingMoreToLearn, RankContext
from harness.training.engine_run import EngineRun, training
from harness.training.judged_steps import JudgedStep, JudgedSteps
from harness.training.saving import GROWTH_INTERVAL, SAVED_AFTER, Save, load, other_training, save

# The batches that an engine trains on before it loads are none of the run's.
FIRST_SPARE_STEP = 7


class _Stretch(NamedTuple):
    steps: list[JudgedStep]
    end: Snapshot


def check(context: RankContext) -> None:
    """Two engines show that all is well. It takes a third to say whether saving is at fault."""
    trial = dataclasses.replace(
        context, trace=Trace(context.env.rank), scratch=context.scratch / "1"
    )
    try:
        _save_and_resume(trial)
    except NothingMoreToLearn:
        again = dataclasses.replace(context, scratch=context.scratch / "2")
        if _hold_both_to_a_run_that_never_saves(again):
            # A fault that does not come back is a fault all the same.
            trial.trace.doubts.append("the run could not go on to its end")
            context.trace.earlier = trial.trace
    else:
        vars(context.trace).update(vars(trial.trace))


def _steps_before_the_save(judged: JudgedSteps) -> _Stretch:
    steps = [judged.step() for _ in range(SAVED_AFTER - 1)]
    steps.append(skip_a_nan_loss(judged) if judged.case.resume == "after_skip" else judged.step())
    return _Stretch(steps, judged.state)


def _steps_after_the_save(judged: JudgedSteps) -> Iterator[JudgedStep]:
    """Far enough for the loss scale to grow, even in an engine that counts one step late."""
    skipped = judged.case.resume == "after_skip"
    clean_steps, situation = (0, "after overflow") if skipped else (SAVED_AFTER, "training")
    for _ in range(clean_steps, GROWTH_INTERVAL + 1):
        yield judged.step(situation)
    judged.finish()


def _save_and_resume(context: RankContext) -> None:
    """Gives up at the first sign that saving or resuming changed the course of training."""
    context.trace.required.add(("resumed loss", ""))
    with training(context, growth_interval=GROWTH_INTERVAL) as run:
        judged = JudgedSteps(run)
        _steps_before_the_save(judged)
        saved = save(run, judged.state, judged.backward.replay.state())
        moment = Moment(SAVED_AFTER, "saving")
        figures = run.figures_against(moment, saved.state, "undisturbed", disturbed_by_saving())
        context.trace.figures.append((moment, figures))
        if on_any_rank(any(figure.error for figure in figures)):
            raise NothingMoreToLearn
        later = _Stretch([*_steps_after_the_save(judged)], judged.state)
    del judged, run  # a heavy engine must be gone before the next is built
    if not _resumes_alike(context, saved, later):
        raise NothingMoreToLearn


def _hold_both_to_a_run_that_never_saves(context: RankContext) -> bool:
    """Whether both went on as that run did."""
    context.trace.required.add(("resumed loss", ""))
    with training(context, growth_interval=GROWTH_INTERVAL) as run:
        judged = JudgedSteps(run)
        earlier = _steps_before_the_save(judged)
        replayed, steps = judged.backward.replay.state(), _steps_after_the_save(judged)
        next_step = _Stretch([next(steps)], judged.state)
        later = _Stretch([*next_step.steps, *steps], judged.state)
    del judged, run

    with training(context, growth_interval=GROWTH_INTERVAL) as run:
        _train_to_the_save(run, earlier)
        saved = save(run, earlier.end, replayed)
        undisturbed = _goes_on_alike(run, next_step, "undisturbed", disturbed_by_saving())
    del run, next_step
    return _resumes_alike(context, saved, later) and undisturbed


def _resumes_alike(context: RankContext, saved: Save, later: _Stretch) -> bool:
    with other_training(context) as run:
        if context.case.resume == "used":
            _use(run)
            run.evaluate(FIRST_SPARE_STEP)
        elif run.recipe.warms_up or (run.recipe.rebuilds_buckets and context.env.world_size > 2):
            _use(run)
            why = "rounds otherwise" if run.recipe.warms_up else "sums in another order"
            note = f"loaded into an engine that had trained, because a new one {why}"
            context.trace.notes.append(note)
        load(run, saved)
        return _goes_on_alike(run, later, "resumed", resumed_run_differs())


def _use(run: EngineRun) -> None:
    """Trains until the order of summation is final, to a step count that is not the saved one."""
    for number in range(SAVED_AFTER + 1):
        run.step(FIRST_SPARE_STEP + number)


def _train_to_the_save(run: EngineRun, uninterrupted: _Stretch) -> None:
    for number, step in enumerate(uninterrupted.steps, 1):
        run.step(number, step.loss_weight)
    moment = Moment(SAVED_AFTER, "repeating")
    figures = run.figures_against(moment, uninterrupted.end, "repeated", runs_not_repeatable())
    run.context.trace.premises.append((moment, figures))
    if on_any_rank(any(figure.error for figure in figures)):
        raise NothingMoreToLearn


def _goes_on_alike(run: EngineRun, stretch: _Stretch, label: str, cause: Cause) -> bool:
    situation = "resuming" if label == "resumed" else "saving"
    record: Figures = []
    for number, step in enumerate(stretch.steps, SAVED_AFTER + 1):
        moment = Moment(number, situation)
        report = run.step(number, step.loss_weight)
        losses, expected = torch.tensor(report.losses), torch.tensor(step.report.losses)
        if label == "resumed" and run.masks:
            _hold_masks_to(step.report.masks, run, moment)
        record.append((moment, exact(f"{label} loss", {"": losses}, {"": expected}, cause)))
    record.append((moment, run.figures_against(moment, stretch.end, label, cause)))
    run.context.trace.figures += record
    return not on_any_rank(any(figure.error for _, figures in record for figure in figures))


def _hold_masks_to(expected: tuple[int, ...], run: EngineRun, moment: Moment) -> None:
    context = run.context
    if context.engine.checkpoint_offer(context.case, context.traits).generators:
        assert run.masks
        figure = holds("resumed dropout", "", run.masks.last == expected, dropout_not_resumed())
        context.trace.figures.append((moment, [figure]))
    else:
        context.trace.notes.append("the engine saves no generator, so dropout's stream starts over")
