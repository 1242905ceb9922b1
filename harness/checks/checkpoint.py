"""The checkpoint check: what an engine saves, and whether a new one goes on from it exactly."""

from typing import Any

import torch
import torch.distributed as dist

from harness.checks.bench import Bench, NothingMoreToLearn
from harness.checks.examiner import ExaminedStep, Examiner
from harness.checks.training import INITIAL_LOSS_SCALE, Training, copied, training
from harness.engines.protocol import Tensors
from harness.judge.saved import any_rank_figures, saved_model_figures, state_figures
from harness.judge.snapshot import Snapshot
from harness.judge.tensors import exact, holds
from harness.judge.trace import Figure, Moment

SAVED_AFTER = 2
STEPS = 4
# The scale grows only after the save, so a lost count of clean steps shows.
GROWTH_INTERVAL = 3


def check_checkpoint(bench: Bench) -> None:
    bench.trace.required.add(("resumed loss", ""))
    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        examiner = Examiner(run)
        uninterrupted = [examiner.step() for _ in range(STEPS)]
        examiner.finish()
    saved = uninterrupted[SAVED_AFTER - 1].after

    with training(bench, growth_interval=GROWTH_INTERVAL) as run:
        _train_to_the_save(run, uninterrupted[:SAVED_AFTER])
        kept = run.engine.set_aside()
        run.engine.save(bench.scratch)
        dist.barrier()
        buffers_by_rank: list[Any] = [None] * bench.env.world_size
        dist.all_gather_object(buffers_by_rank, saved.buffers)
        if bench.env.rank == 0:
            _examine_files(run, saved, buffers_by_rank)
        cause = "saving changed the run that saved"
        _goes_on_alike(run, uninterrupted[SAVED_AFTER : SAVED_AFTER + 1], "undisturbed", cause)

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
        _restore_what_was_lost(run, saved, buffers_by_rank, kept)
        cause = "the resumed run differs from the uninterrupted one, from the same visible state"
        _goes_on_alike(run, uninterrupted[SAVED_AFTER:], "resumed", cause)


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


def _goes_on_alike(run: Training, steps: list[ExaminedStep], label: str, cause: str) -> None:
    trace = run.bench.trace
    situation = "resuming" if label == "resumed" else "saving"
    for number, step in enumerate(steps, SAVED_AFTER + 1):
        moment = Moment(number, situation)
        losses = torch.tensor(run.step(number, step.loss_weight).losses)
        expected = torch.tensor(step.report.losses)
        figures: list[Figure] = exact(f"{label} loss", {"": losses}, {"": expected}, cause)
        trace.figures.append((moment, figures))
    trace.figures.append((moment, state_figures(label, run.snapshot(moment), step.after, cause)))
