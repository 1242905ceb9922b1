"""The checkpoint check: what an engine saves, and whether a new one goes on from it exactly."""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness.checks.bench import Bench, NothingMoreToLearn
from harness.checks.examiner import ExaminedStep, Examiner
from harness.checks.training import INITIAL_LOSS_SCALE, Training, copied, training
from harness.engines.protocol import Tensors
from harness.judge.saved import any_rank_figures, saved_model_figures, state_figures
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import exact, holds
from harness.judge.trace import Moment, Record, Trace

SAVED_AFTER = 2
STEPS = 4
# The scale grows only after the save, so a lost count of clean steps shows.
GROWTH_INTERVAL = 3
SAVING_DISTURBS = "saving changed the run that saved"


class _Save(NamedTuple):
    state: Snapshot
    buffers_by_rank: list[Tensors]
    kept: dict[str, Any]


def check_checkpoint(bench: Bench) -> None:
    """Two engines show that all is well. It takes a third to say whether saving is at fault."""
    trial = dataclasses.replace(bench, trace=Trace(bench.env.rank), scratch=bench.scratch / "trial")
    try:
        _save_and_resume(trial)
    except NothingMoreToLearn:
        # A fault that does not come back is a fault all the same, so this is no second chance.
        trial.trace.doubts.append("the run could not go on to its end")
        bench.trace.earlier = trial.trace
        _hold_both_to_a_run_that_never_saves(bench)
    else:
        vars(bench.trace).update(vars(trial.trace))


def _save_and_resume(bench: Bench) -> None:
    """Gives up at the first sign that saving or resuming changed the course of training."""
    bench.scratch.mkdir(exist_ok=True)
    bench.trace.required.add(("resumed loss", ""))
    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        examiner = Examiner(run)
        for _ in range(SAVED_AFTER):
            examiner.step()
        save = _save(run, examiner.state)
        moment = Moment(SAVED_AFTER, "saving")
        figures = state_figures("undisturbed", run.snapshot(moment), save.state, SAVING_DISTURBS)
        bench.trace.figures.append((moment, figures))
        if run.on_any_rank(any(figure.error for figure in figures)):
            raise NothingMoreToLearn
        later = [examiner.step() for _ in range(STEPS - SAVED_AFTER)]
        examiner.finish()
    if not _resumes_alike(bench, save, later):
        raise NothingMoreToLearn


def _hold_both_to_a_run_that_never_saves(bench: Bench) -> None:
    bench.trace.required.add(("resumed loss", ""))
    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        examiner = Examiner(run)
        uninterrupted = [examiner.step() for _ in range(STEPS)]
        examiner.finish()

    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        _train_to_the_save(run, uninterrupted[:SAVED_AFTER])
        save = _save(run, uninterrupted[SAVED_AFTER - 1].after)
        next_step = uninterrupted[SAVED_AFTER : SAVED_AFTER + 1]
        _goes_on_alike(run, next_step, "undisturbed", SAVING_DISTURBS)
    _resumes_alike(bench, save, uninterrupted[SAVED_AFTER:])


def _save(run: Training, state: Snapshot) -> _Save:
    kept = run.engine.set_aside()
    run.engine.save(run.bench.scratch)
    buffers_by_rank: list[Any] = [None] * run.bench.env.world_size
    dist.all_gather_object(buffers_by_rank, state.buffers)  # which waits for every rank's files
    if run.bench.env.rank == 0:
        _examine_files(run, state, buffers_by_rank)
    return _Save(state, buffers_by_rank, kept)


def _resumes_alike(bench: Bench, save: _Save, later: list[ExaminedStep]) -> bool:
    # Nothing that the new engine starts with may pass for something that it loaded.
    with training(
        bench,
        growth_interval=GROWTH_INTERVAL,
        seed=bench.case.seed + 1,
        loss_scale=INITIAL_LOSS_SCALE / 16,
    ) as run:
        if run.recipe.rebuilds_buckets and bench.env.world_size > 2:
            _settle(run)
        run.engine.load(bench.scratch)
        _restore_what_was_lost(run, *save)
        cause = "the resumed run differs from the uninterrupted one, from the same visible state"
        return not run.on_any_rank(not _goes_on_alike(run, later, "resumed", cause))


def _train_to_the_save(run: Training, uninterrupted: list[ExaminedStep]) -> None:
    for number, step in enumerate(uninterrupted, 1):
        run.step(number, step.loss_weight)
    moment = Moment(SAVED_AFTER, "repeating")
    cause = "two runs differ before any save, so none can be held to another bit for bit"
    figures = state_figures("repeated", run.snapshot(moment), uninterrupted[-1].after, cause)
    run.bench.trace.premises.append((moment, figures))
    if run.on_any_rank(any(figure.error for figure in figures)):
        raise NothingMoreToLearn


def _settle(run: Training) -> None:
    """Trains until the order of summation is final, to a step count that is not the saved one."""
    for number in range(SAVED_AFTER + 1):
        run.step(STEPS + 1 + number)
    run.bench.trace.notes.append(
        "loaded into an engine that had trained, because a new one sums in another order"
    )


def _examine_files(run: Training, saved: Snapshot, buffers_by_rank: list[Tensors]) -> None:
    bench = run.bench
    checkpoint = run.engine.read_checkpoint(bench.scratch)
    names = list(bench.model.build(0).state_dict())
    figures = saved_model_figures(
        copied(checkpoint.model), names, saved, run.layout, buffers_by_rank, run.recipe.weights
    )
    if checkpoint.optimizer is None:
        bench.trace.notes.append("the saved optimizer state was checked by resuming from it only")
    else:
        moments, steps = run.sorted_state(checkpoint.optimizer)
        cause = "the file does not hold the engine's live state"
        figures += exact("saved step", steps, saved.steps, cause)
        for key, expected in saved.moments.items():
            figures += exact("saved moments", moments[key], expected, cause)
    bench.trace.figures.append((Moment(SAVED_AFTER, "saving"), figures))


def _restore_what_was_lost(
    run: Training, saved: Snapshot, buffers_by_rank: list[Tensors], kept: dict[str, Any]
) -> None:
    moment, trace = Moment(SAVED_AFTER, "loading"), run.bench.trace
    loaded, wanted = run.snapshot(moment).parts(), saved.parts()
    # A checkpoint holds one rank's buffers, as DDP's does. Each rank gets its own back by hand.
    buffers = loaded.pop("buffers")
    cause = "the checkpoint lost the buffers"
    figures = any_rank_figures("restored buffers", buffers, saved.buffers, buffers_by_rank, cause)
    for name, buffer in run.engine.buffers().items():
        buffer.copy_(saved.buffers[name])

    stranded = []
    for part, tensors in loaded.items():
        cause = f"the checkpoint lost the {part}"
        restored = exact(f"restored {part}", tensors, wanted[part], cause)
        if part in ("masters", "moments"):
            restored += [
                holds(f"restored {part}", name, tensors[name].dtype == was.dtype, "another dtype")
                for name, was in wanted[part].items()
            ]
        figures += restored
        if run.on_any_rank(any(figure.error for figure in restored)):
            if part in kept:
                with torch.no_grad():
                    run.engine.put_back(part, kept[part])
            else:
                stranded.append(part)
    trace.figures.append((moment, figures))
    if stranded:
        trace.notes.append(f"not resumed: no way to restore by hand the {', '.join(stranded)}")
        raise NothingMoreToLearn


def _goes_on_alike(run: Training, steps: list[ExaminedStep], label: str, cause: str) -> bool:
    situation = "resuming" if label == "resumed" else "saving"
    record: Record = []
    for number, step in enumerate(steps, SAVED_AFTER + 1):
        moment = Moment(number, situation)
        losses = torch.tensor(run.step(number, step.loss_weight).losses)
        expected = torch.tensor(step.report.losses)
        record.append((moment, exact(f"{label} loss", {"": losses}, {"": expected}, cause)))
    record.append((moment, state_figures(label, run.snapshot(moment), step.after, cause)))
    run.bench.trace.figures += record
    return not any(figure.error for _, figures in record for figure in figures)
